"""Held-out games, paired intervals and the verdict."""
