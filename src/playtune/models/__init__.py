"""Token-level work on a language model: chat rendering, prefix trees, decoding."""
