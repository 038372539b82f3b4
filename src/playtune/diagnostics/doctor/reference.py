"""Qwen3 and LoRA written out in fp32. It reads a model's weights, and runs none of its code."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from playtune.models.samples import Ids


def reference_logits(model: Any, ids: Ids) -> torch.Tensor:
    """Positions x vocabulary, with a gradient for the adapter."""
    return _linear(model.get_output_embeddings(), reference_states(model, ids))


def reference_states(model: Any, ids: Ids) -> torch.Tensor:
    config, body = model.config, model.get_decoder()
    half = config.head_dim // 2
    rates = config.rope_parameters["rope_theta"] ** -(torch.arange(half) / half)
    angles = (torch.arange(len(ids))[:, None] * rates).to(model.device)

    def norm(layer: Any, x: torch.Tensor) -> torch.Tensor:
        scaled: torch.Tensor = x / (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).sqrt()
        return scaled * layer.weight.float()  # type: ignore[no-any-return]

    def rotated(x: torch.Tensor) -> torch.Tensor:
        a, b = x.split(half, dim=-1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1
        )

    x = body.embed_tokens.weight[list(ids)].float()
    for layer in body.layers:
        own, mlp, h = layer.self_attn, layer.mlp, norm(layer.input_layernorm, x)
        q, k, v = (
            _linear(each, h).unflatten(1, (-1, 2 * half)).transpose(0, 1)
            for each in (own.q_proj, own.k_proj, own.v_proj)
        )
        q, k = rotated(norm(own.q_norm, q)), rotated(norm(own.k_norm, k))
        h = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + _linear(own.o_proj, h.transpose(0, 1).flatten(1))
        h = norm(layer.post_attention_layernorm, x)
        x = x + _linear(mlp.down_proj, silu(_linear(mlp.gate_proj, h)) * _linear(mlp.up_proj, h))
    return norm(body.norm, x)


def _linear(layer: Any, x: torch.Tensor) -> torch.Tensor:
    weight = getattr(layer, "base_layer", layer).weight
    y: torch.Tensor = _Frozen.apply(x, weight)  # type: ignore[no-untyped-call]
    for name, down in getattr(layer, "lora_A", {}).items():
        y = y + layer.scaling[name] * x @ down.weight.T @ layer.lora_B[name].weight.T
    return y


class _Frozen(torch.autograd.Function):
    """Widens the weight again for the backward pass, since all of them would not fit a card."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: Any) -> torch.Tensor:
        context.weight = weight
        return x @ _widened(weight).T

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ _widened(context.weight), None


def _widened(weight: Any) -> torch.Tensor:
    if hasattr(weight, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data, weight.quant_state)
    widened: torch.Tensor = weight.float()
    return widened
