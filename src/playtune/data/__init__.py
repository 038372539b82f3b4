"""Reads SFT traces and turns them into batches."""
