"""Sampling and scoring on prefix trees, so that each distinct token is computed once."""
