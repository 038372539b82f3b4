"""A plain fp32 implementation of Qwen3 with LoRA, which uses a model's weights but not its code."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from playtune.models.samples import Ids


def reference_logits(model: Any, ids: Ids) -> torch.Tensor:
    """Return the logits, of shape (positions, vocabulary), with gradients for the adapter."""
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
        attention, mlp, h = layer.self_attn, layer.mlp, norm(layer.input_layernorm, x)
        q, k, v = (
            _linear(projection, h).unflatten(1, (-1, 2 * half)).transpose(0, 1)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        q, k = rotated(norm(attention.q_norm, q)), rotated(norm(attention.k_norm, k))
        h = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + _linear(attention.o_proj, h.transpose(0, 1).flatten(1))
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
    """A product with a frozen weight, which is converted to fp32 again for the backward pass.

    Keeping fp32 copies of all the weights would not fit on a GPU.
    """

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
