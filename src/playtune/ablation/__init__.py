"""Ablations: each arm is trained on several seeds, and the arms are compared by seed."""
