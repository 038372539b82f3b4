"""The `survey` command, which checks a GPU in a few short calls that share only one file."""
