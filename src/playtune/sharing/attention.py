"""Runs an unchanged transformers model with attention of our own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AttentionInterface

Attention = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]
"""(layer, queries, keys, values, scale), each heads x tokens x width, to tokens x heads x width."""

KeysAndValues = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""For each layer."""

# The kernels behind `scaled_dot_product_attention`. They also give the log of the softmax's sum.
flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def hidden_states(
    model: Any, tokens: torch.Tensor, positions: torch.Tensor, attention: Attention
) -> torch.Tensor:
    decoder = model.get_decoder()
    usual, decoder.config._attn_implementation = decoder.config._attn_implementation, "playtune"
    try:
        output = decoder(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attention
        )
    finally:
        decoder.config._attn_implementation = usual
    hidden: torch.Tensor = output.last_hidden_state[0]
    return hidden


def _attend(
    module: Any,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: None,
    scaling: float,
    attend: Attention,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return attend(module.layer_idx, queries[0], keys[0], values[0], scaling)[None], None


AttentionInterface.register("playtune", _attend)


def additive_mask(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(allowed, 0.0, -torch.inf).to(dtype)
