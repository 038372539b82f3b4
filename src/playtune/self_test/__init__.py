"""What `doctor` runs: a backend on a tiny random Qwen3, against plain transformers."""
