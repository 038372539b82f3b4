"""Ablations: arms trained on several seeds, each run in its own process, and compared."""
