"""Explains from a run's stored files why it did not improve, and suggests what to try next."""
