"""The `doctor` command, which checks this machine with random models that need no download."""
