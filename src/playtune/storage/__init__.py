"""The run directory, its checkpoints, and what may change when it is opened again."""
