"""The forward pass on a CPU, over a transformers model's own weights, with any attention."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch

from playtune.models.prefix_tree.projections import FrozenWeight, Fused, Project, product

# Those with plain attention, a gated MLP and a bare linear head. A test runs each one.
MODEL_TYPES = ("llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")

Attention = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]
"""From a layer's number, its scaled queries (tokens x heads x width) and its entries (tokens x
keys, values x key heads x width) to the result, shaped as the queries."""

Forward = Callable[[torch.Tensor, torch.Tensor, Attention], torch.Tensor]
"""From tokens and their positions to the last hidden states."""


class _Projections(NamedTuple):
    qkv: Project
    output: Project
    gate_and_up: Project
    down: Project


class Network:
    def __init__(self, model: Any) -> None:
        self._decoder, self.head = model.get_decoder(), model.get_output_embeddings().weight
        self._fused = [
            (
                Fused(attention.q_proj, attention.k_proj, attention.v_proj),
                Fused(attention.o_proj),
                Fused(mlp.gate_proj, mlp.up_proj),
                Fused(mlp.down_proj),
            )
            for attention, mlp in ((each.self_attn, each.mlp) for each in self._decoder.layers)
        ]
        self.layers, self.dtype = len(self._fused), model.dtype
        self.heads: int = model.config.num_attention_heads
        self.key_heads: int = model.config.num_key_value_heads
        self.width: int = self._decoder.layers[0].self_attn.head_dim
        self._norms_come_last = model.config.model_type == "olmo2"

    @cached_property
    def _frozen_head(self) -> FrozenWeight:
        return FrozenWeight(self.head)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Without a gradient."""
        is_trained = self.head.requires_grad
        return product(hidden, self.head) if is_trained else self._frozen_head.times(hidden)

    def as_it_is(self) -> Forward:
        """It holds until the weights next change, or for one backward pass."""
        projections = [_Projections(*(each.as_it_is() for each in own)) for own in self._fused]

        def forward(
            tokens: torch.Tensor, positions: torch.Tensor, attention: Attention
        ) -> torch.Tensor:
            hidden = self._decoder.embed_tokens(tokens)
            rotation = self._rotation(hidden, positions)
            for number, (layer, own) in enumerate(zip(self._decoder.layers, projections)):  # noqa: B905
                first = hidden if self._norms_come_last else _norm(layer.input_layernorm, hidden)
                queries, entries = self._heads(layer.self_attn, own.qkv(first), rotation)
                hidden = self._rest(layer, own, hidden, attention(number, queries, entries))
            return _norm(self._decoder.norm, hidden)

        return forward

    def _rotation(
        self, hidden: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The sines carry the sign, so that a roll by half a head does the rest."""
        cos, sin = (e[0, :, None] for e in self._decoder.rotary_emb(hidden, positions[None]))
        signs = torch.tensor([-1, 1]).repeat_interleave(self.width // 2)
        return cos.to(self.dtype), (sin * signs).to(self.dtype)

    def _heads(
        self, module: Any, qkv: torch.Tensor, rotation: tuple[torch.Tensor, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Queries and entries."""
        by_head, sizes = qkv.view(len(qkv), -1, self.width), [self.heads, self.key_heads]
        turning, values = by_head.split([sum(sizes), self.key_heads], dim=1)
        if hasattr(module, "q_norm"):
            pairs = zip((module.q_norm, module.k_norm), turning.split(sizes, dim=1), strict=True)
            turning = torch.cat([_head_norm(norm, own) for norm, own in pairs], dim=1)
        if getattr(module, "use_rope", True):
            cos, sin = rotation
            turning = torch.addcmul(turning * cos, turning.roll(self.width // 2, dims=2), sin)
        queries, keys = turning.split(sizes, dim=1)
        return queries * module.scaling, torch.stack([keys, values], dim=1)

    def _rest(
        self, layer: Any, own: _Projections, hidden: torch.Tensor, attended: torch.Tensor
    ) -> torch.Tensor:
        """All that follows the attention."""

        def gated(rows: torch.Tensor) -> torch.Tensor:
            gate, up = own.gate_and_up(rows).chunk(2, dim=1)
            return layer.mlp.act_fn(gate) * up  # type: ignore[no-any-return]

        if self._norms_come_last:
            hidden = hidden + _norm(layer.post_attention_layernorm, own.output(attended.flatten(1)))
            return hidden + _norm(layer.post_feedforward_layernorm, own.down(gated(hidden)))
        hidden = own.output(attended.flatten(1), hidden)
        return own.down(gated(_norm(layer.post_attention_layernorm, hidden)), hidden)


def _head_norm(norm: Any, heads: torch.Tensor) -> torch.Tensor:
    """Qwen3 has one for each head, and OLMo one across them."""
    return _norm(norm, heads.reshape(len(heads), -1, len(norm.weight))).view(heads.shape)


def _norm(norm: Any, rows: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return _unit(rows, norm.variance_epsilon)[0].mul_(norm.weight)
    apply: Callable[..., torch.Tensor] = _UnitRms.apply
    return apply(rows, norm.variance_epsilon) * norm.weight  # type: ignore[no-any-return]


def _unit(rows: torch.Tensor, epsilon: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows with a root mean square of one, and the factor that took them there."""
    wide = rows.float()
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    factor = length.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()
    return (wide * factor).to(rows.dtype), factor


class _UnitRms(torch.autograd.Function):
    """Autograd would keep the rows in 32 bits, and cross them three times as often."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, epsilon: float) -> torch.Tensor:
        unit, factor = _unit(rows, epsilon)
        context.save_for_backward(unit, factor)
        return unit

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        unit, factor = context.saved_tensors
        along = (gradient * unit).mean(dim=-1, keepdim=True)
        return torch.addcmul(gradient, unit, along, value=-1).mul_(factor.to(unit.dtype)), None
