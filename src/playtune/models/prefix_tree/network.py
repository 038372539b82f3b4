"""The CPU's forward pass. It uses a transformers model's weights, and the caller's attention."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import silu

from playtune.models.prefix_tree.activations import Memo, no_memo
from playtune.models.prefix_tree.projections import FrozenWeight, Fused, Project

# These model types have plain attention, a gated MLP and a linear head. A test runs each one.
MODEL_TYPES = ("llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")
_MOST_BYTES_TO_COPY = 2**31

Attention = Callable[[int, torch.Tensor, torch.Tensor, Memo], torch.Tensor]
"""An attention function, which returns a tensor in the shape of the queries.

It takes a layer's number, the scaled queries (tokens x heads x width), the entries and a memo. The
entries are the keys and values, stacked as tokens x 2 x key heads x width.
"""

Forward = Callable[..., torch.Tensor]
"""A forward pass, which takes tokens, their positions, an attention function and a memo.

It returns the last hidden states of the rows `wanted`, or of all rows if that is None.
"""


class _Rotation(NamedTuple):
    """Rotary position embeddings for the concatenated queries and keys, with the queries' scale."""

    cos: torch.Tensor
    sin: torch.Tensor
    """The sines with the rotation's signs applied, so that rolling by half a head completes it."""
    scales: torch.Tensor


class _Projections(NamedTuple):
    qkv: Project
    output: Project
    gate_and_up: Project
    down: Project


class Network:
    def __init__(self, model: Any) -> None:
        self._decoder, self.head = model.get_decoder(), model.get_output_embeddings().weight
        packs = sum(weight.nbytes for weight in model.parameters()) <= _MOST_BYTES_TO_COPY
        self._fused = [
            (
                Fused(attention.q_proj, attention.k_proj, attention.v_proj, packs=packs),
                Fused(attention.o_proj, packs=packs),
                Fused(mlp.gate_proj, mlp.up_proj, packs=packs),
                Fused(mlp.down_proj, packs=packs),
            )
            for attention, mlp in ((layer.self_attn, layer.mlp) for layer in self._decoder.layers)
        ]
        self.logits = FrozenWeight(self.head, packs and not self.head.requires_grad).times
        self.layers, self.dtype = len(self._fused), model.dtype
        self.heads: int = model.config.num_attention_heads
        self.key_heads: int = model.config.num_key_value_heads
        self.width: int = self._decoder.layers[0].self_attn.head_dim
        self._norms_come_last = model.config.model_type == "olmo2"
        self._has_silu = model.config.hidden_act == "silu"

    @property
    def bytes_a_token(self) -> int:
        """The bytes that one token's activations take, over all layers."""
        outputs = sum(fused.outputs for fused in self._fused[0]) + self.heads * self.width
        return int(self.layers * outputs * self.dtype.itemsize)

    def with_current_weights(self) -> Forward:
        """Return a forward pass with the current weights.

        It is valid until the weights change. With gradients, it is valid for one backward pass.
        """
        layers = [
            (layer, _Projections(*(fused.with_current_weights() for fused in fused_layers)))
            for layer, fused_layers in zip(self._decoder.layers, self._fused, strict=True)
        ]

        def forward(
            tokens: torch.Tensor,
            positions: torch.Tensor,
            attention: Attention,
            memo: Memo,
            wanted: torch.Tensor | None = None,
        ) -> torch.Tensor:
            hidden = self._decoder.embed_tokens(tokens)
            rotation = self._rotation(hidden, positions)
            for number, (layer, projections) in enumerate(layers):
                inputs = hidden if self._norms_come_last else _norm(layer.input_layernorm, hidden)
                heads = self._heads(layer.self_attn, projections.qkv(inputs, None, memo), rotation)
                attended = attention(number, *heads, memo)
                # After the last attention, only the wanted rows are computed, without the memo.
                if number == self.layers - 1:
                    memo, rows = no_memo, slice(None) if wanted is None else wanted
                    hidden, attended = hidden[rows], attended[rows]
                if len(hidden):
                    hidden = self._after_attention(
                        layer, projections, hidden, attended.flatten(1), memo
                    )
            return _norm(self._decoder.norm, hidden)

        return forward

    def _rotation(self, hidden: torch.Tensor, positions: torch.Tensor) -> _Rotation:
        cos, sin = (
            table[0, :, None] for table in self._decoder.rotary_emb(hidden.float(), positions[None])
        )
        signs = torch.tensor([-1, 1]).repeat_interleave(self.width // 2)
        scales = torch.tensor([[self.width**-0.5]] * self.heads + [[1.0]] * self.key_heads)
        return _Rotation(
            *(table.to(self.dtype) for table in (cos * scales, sin * signs * scales, scales))
        )

    def _heads(
        self, module: Any, qkv: torch.Tensor, rotation: _Rotation
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the queries and the stacked keys and values, after any norm and rotation."""
        by_head, sizes = qkv.view(len(qkv), -1, self.width), [self.heads, self.key_heads]
        queries_and_keys, values = by_head.split([sum(sizes), self.key_heads], dim=1)
        if hasattr(module, "q_norm"):
            pairs = zip(
                (module.q_norm, module.k_norm), queries_and_keys.split(sizes, dim=1), strict=True
            )
            queries_and_keys = torch.cat([_head_norm(norm, heads) for norm, heads in pairs], dim=1)
        if getattr(module, "use_rope", True):
            rolled = queries_and_keys.roll(self.width // 2, dims=2)
            queries_and_keys = (queries_and_keys * rotation.cos).addcmul_(rolled, rotation.sin)
        else:
            queries_and_keys = queries_and_keys * rotation.scales
        queries, keys = queries_and_keys.split(sizes, dim=1)
        return queries, torch.stack([keys, values], dim=1)

    def _after_attention(
        self,
        layer: Any,
        projections: _Projections,
        hidden: torch.Tensor,
        attended: torch.Tensor,
        memo: Memo,
    ) -> torch.Tensor:
        """Run the rest of a layer: the output projection, the MLP and the residual connections."""
        if self._norms_come_last:
            hidden = hidden + _norm(
                layer.post_attention_layernorm, projections.output(attended, None, memo)
            )
            gated = self._gated(layer.mlp, projections.gate_and_up(hidden, None, memo))
            change = projections.down(gated, None, memo)
            return hidden + _norm(layer.post_feedforward_layernorm, change)
        hidden = projections.output(attended, hidden, memo)
        both = projections.gate_and_up(_norm(layer.post_attention_layernorm, hidden), None, memo)
        return projections.down(self._gated(layer.mlp, both), hidden, memo)

    def _gated(self, mlp: Any, both: torch.Tensor) -> torch.Tensor:
        if self._has_silu:
            apply: Callable[..., torch.Tensor] = _SwiGlu.apply
            return apply(both) if both.requires_grad else _SwiGlu.of(both)
        gate, up = both.chunk(2, dim=1)
        return torch.mul(mlp.act_fn(gate), up)


def _head_norm(norm: Any, heads: torch.Tensor) -> torch.Tensor:
    """Apply a query or key norm. Qwen3 normalises each head, and OLMo all heads together."""
    return _norm(norm, heads.reshape(len(heads), -1, len(norm.weight))).view(heads.shape)


def _norm(norm: Any, rows: torch.Tensor) -> torch.Tensor:
    if not rows.requires_grad and not norm.weight.requires_grad:
        return torch.rms_norm(rows, norm.weight.shape, norm.weight, norm.variance_epsilon)
    apply: Callable[..., torch.Tensor] = _UnitRms.apply
    return apply(rows, norm.variance_epsilon) * norm.weight  # type: ignore[no-any-return]


class _UnitRms(torch.autograd.Function):
    """RMS normalisation without its weight, with an explicit backward pass.

    Autograd would keep the rows in 32 bits, and pass over them three times as often.
    """

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, epsilon: float) -> torch.Tensor:
        wide = rows.to(torch.float32, copy=True)
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        factor = length.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()
        context.save_for_backward(unit := wide.mul_(factor).to(rows.dtype), factor)
        return unit

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        unit, factor = context.saved_tensors
        along = (gradient * unit).sum(dim=-1, keepdim=True)
        across = torch.addcmul(gradient, unit, along, value=-1 / unit.shape[-1])
        return across.mul_(factor.to(unit.dtype)), None


class _SwiGlu(torch.autograd.Function):
    """SwiGLU that saves only its input, and writes both of its gradients into one tensor."""

    @staticmethod
    def of(both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, dim=1)
        return silu(gate).mul_(up)

    @staticmethod
    def forward(context: Any, both: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(both)
        return _SwiGlu.of(both)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        [both] = context.saved_tensors
        (gate, up), for_both = both.chunk(2, dim=1), torch.empty_like(both)
        for_gate, for_up = for_both.chunk(2, dim=1)
        torch.ops.aten.silu_backward.grad_input(gradient * up, gate, grad_input=for_gate)
        torch.mul(silu(gate), gradient, out=for_up)
        return for_both
