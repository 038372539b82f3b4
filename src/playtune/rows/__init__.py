"""Reads the rows of datasets, questions and traces."""
