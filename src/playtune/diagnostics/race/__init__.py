"""Races playtune against the stock trainer to a validation score. See docs/benchmarks.md."""
