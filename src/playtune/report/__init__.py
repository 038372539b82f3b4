"""Writes a run's report, its charts and the model card."""
