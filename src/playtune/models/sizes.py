"""Computes a model's sizes from its configuration, without loading its weights."""

from typing import Any


def count_weights(config: Any, rank: int) -> tuple[int, int]:
    """Return the parameter counts of the model and of its adapter, without norms and biases."""
    config = config.get_text_config()
    width, (queries, keys) = config.hidden_size, _attention_widths(config)
    inner = getattr(config, "intermediate_size", None)
    sides = [queries] * 2 + [keys] * 2 + [inner if isinstance(inner, int) else 4 * width] * 3
    tables = config.vocab_size * width * (1 if getattr(config, "tie_word_embeddings", 0) else 2)
    layers = config.num_hidden_layers
    return tables + layers * width * sum(sides), layers * rank * (sum(sides) + width * len(sides))


def count_cache_values(config: Any) -> int:
    """Return how many numbers one token adds to the KV cache, over all layers."""
    config = config.get_text_config()
    return int(2 * config.num_hidden_layers * _attention_widths(config)[1])


def _attention_widths(config: Any) -> tuple[int, int]:
    heads = config.num_attention_heads
    head = getattr(config, "head_dim", None) or config.hidden_size // heads
    return head * heads, head * (getattr(config, "num_key_value_heads", None) or heads)
