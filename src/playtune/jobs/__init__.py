"""Starts runs in separate processes, on this machine or through Slurm."""
