"""What `doctor` runs: checks of this machine, on random models that need no download."""
