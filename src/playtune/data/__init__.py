"""SFT traces, from a file to batches."""
