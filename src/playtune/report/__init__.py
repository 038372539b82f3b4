"""The report of a run, its charts, and the model card."""
