"""Runs Python that a model wrote, without access to the machine."""
