"""SFT traces: from a file as people save it, to batches of rows."""
