"""The run directory, its checkpoints, and the rules for resuming it."""
