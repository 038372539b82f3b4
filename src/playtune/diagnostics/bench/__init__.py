"""Times whole GRPO steps of playtune and of the stock trainer. See docs/benchmarks.md."""
