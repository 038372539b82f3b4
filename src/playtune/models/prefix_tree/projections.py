"""A model's linear layers on a CPU, with LoRA. Layers with the same input share one product.

The matrix products use oneDNN, because torch's default library does not use AVX-512 on AMD
processors. On a processor that has only AVX2, the default library is a tenth faster in fp32, unless
there are few rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.nn.functional import linear

from playtune.models.prefix_tree.activations import Memo

Project = Callable[[torch.Tensor, torch.Tensor | None, Memo], torch.Tensor]
"""A projection, which takes input rows, an optional residual to add and a memo, and gives rows."""

_USUAL_ROWS, _FEW_ROWS = 64, 48
_LARGE_WEIGHT = 2**17
_HAS_ONEDNN: bool = torch.backends.mkldnn.is_available()
# This asks the processor, because oneDNN stays the faster where only a setting rules out AVX-512.
_HAS_ONLY_AVX2 = torch.cpu._is_avx2_supported() and not torch.cpu._is_avx512_supported()


def product(
    rows: torch.Tensor, weight: torch.Tensor, onto: torch.Tensor | None = None
) -> torch.Tensor:
    """Return `rows @ weight.T + onto`, without a gradient. This may overwrite `onto`."""
    onednn: Any = torch.ops.mkldnn._linear_pointwise
    is_fast, is_fp32 = has_fast_products(rows), rows.dtype == torch.float32
    if is_fast and is_fp32 and len(rows) <= _FEW_ROWS and _is_large(weight):
        # oneDNN rearranges only its second operand, so with the operands swapped it reads the
        # weights once, in place.
        swapped: torch.Tensor = onednn.default(weight, rows, None, "none", [], "").T
        return swapped.contiguous() if onto is None else onto.add_(swapped)
    if not is_fast or (is_fp32 and _HAS_ONLY_AVX2):
        return linear(rows, weight) if onto is None else onto.addmm_(rows, weight.T)
    if onto is None:
        return onednn.default(rows, weight, None, "none", [], "")  # type: ignore[no-any-return]
    return onednn.binary(rows, onto, weight, None, "add")  # type: ignore[no-any-return]


def _is_large(weight: torch.Tensor) -> bool:
    return weight.is_contiguous() and weight.numel() > _LARGE_WEIGHT


def has_fast_products(like: torch.Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and like.device.type == "cpu"
        and (like.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


class FrozenWeight:
    def __init__(self, weight: torch.Tensor, packs: bool) -> None:
        """Wrap a frozen weight. With `packs`, also keep a copy in the kernel's memory layout.

        The packed copy makes decoding faster. None is kept in fp32, where it would take twice the
        memory.
        """
        self.plain = self._packed = weight.detach()
        if packs and has_fast_products(weight) and weight.dtype != torch.float32:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self.plain, _USUAL_ROWS)

    def times(self, rows: torch.Tensor, onto: torch.Tensor | None = None) -> torch.Tensor:
        return product(rows, self._packed, onto)


class Fused:
    """Linear layers that share an input. Their frozen weights become views of one matrix."""

    def __init__(self, *layers: Any, packs: bool) -> None:
        self._adapted = [layer for layer in layers if isinstance(layer, LoraLayer)]
        self._bases = [getattr(layer, "base_layer", layer) for layer in layers]
        weights, self._frozen = [base.weight for base in self._bases], None
        self.outputs = sum(map(len, weights))
        if not weights[0].requires_grad:
            self._frozen = FrozenWeight(torch.cat(weights), packs)
            parts = self._frozen.plain.split(list(map(len, weights)))
            for weight, part in zip(weights, parts, strict=True):
                weight.data = part

    def with_current_weights(self) -> Project:
        """Return the projection with the current weights. It is valid until they change."""
        if not self._frozen:
            project = _trained(_joined([base.weight for base in self._bases]))
        else:
            project = self._with_lora(self._frozen) if self._adapted else _plain(self._frozen)
        if self._bases[0].bias is None:
            return project
        bias = _joined([base.bias for base in self._bases])
        return lambda *inputs: project(*inputs) + bias

    def _with_lora(self, frozen: FrozenWeight) -> Project:
        """Return a projection that adds LoRA's output to that of the frozen weights.

        LoRA is never merged into the weights, because 16 bits would round a small update away.
        """
        parts = [lora_parts(layer) for layer in self._adapted]
        down = _joined([down for down, _, _ in parts]).to(frozen.plain.dtype)
        up = torch.block_diag(*((up * scale).to(down.dtype) for _, up, scale in parts))
        if torch.is_grad_enabled():
            apply: Callable[..., torch.Tensor] = _Adapted.apply
            return lambda rows, plus, memo: apply(rows, plus, frozen, down, up, memo)
        changed = partial(_with_lora_output, frozen, up)
        return lambda rows, plus, memo: memo(changed, rows, product(rows, down), plus)


def _with_lora_output(
    frozen: FrozenWeight,
    up: torch.Tensor,
    rows: torch.Tensor,
    narrow: torch.Tensor,
    plus: torch.Tensor | None,
) -> torch.Tensor:
    """Add LoRA's output inside the frozen weight's product, before that is rounded.

    A small output would be lost if it were added to a result that is already in 16 bits.
    """
    return _plus(frozen.times(rows, product(narrow, up)), plus)


def _plus(outputs: torch.Tensor, plus: torch.Tensor | None) -> torch.Tensor:
    return outputs if plus is None else outputs.add_(plus)


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


def _plain(frozen: FrozenWeight) -> Project:
    return lambda rows, plus, _: _plus(frozen.times(rows), plus)


def _trained(weight: torch.Tensor) -> Project:
    apply: Callable[..., torch.Tensor] = _Trained.apply
    return lambda rows, plus, _: apply(rows, plus, weight)


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, plus: torch.Tensor | None, weight: torch.Tensor
    ) -> torch.Tensor:
        context.save_for_backward(rows, weight)
        return _plus(product(rows, weight), plus)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight = context.saved_tensors
        for_plus = gradient if context.needs_input_grad[1] else None
        return product(gradient, weight.T), for_plus, product(gradient.T, rows.T)


class _Adapted(torch.autograd.Function):
    """A frozen projection plus LoRA, with an explicit backward pass.

    Sums are taken inside the matrix products, so wide tensors are read less often than with
    autograd.
    """

    @staticmethod
    def forward(
        context: Any,
        rows: torch.Tensor,
        plus: torch.Tensor | None,
        frozen: FrozenWeight,
        down: torch.Tensor,
        up: torch.Tensor,
        memo: Memo,
    ) -> torch.Tensor:
        narrow = product(rows, down)
        context.save_for_backward(rows, narrow, down, up)
        context.frozen = frozen
        return memo(partial(_with_lora_output, frozen, up), rows, narrow, plus)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, narrow, down, up = context.saved_tensors
        for_narrow, for_rows = product(gradient, up.T), None
        if context.needs_input_grad[0]:
            for_rows = product(gradient, context.frozen.plain.T, product(for_narrow, down.T))
        for_plus = gradient if context.needs_input_grad[1] else None
        for_down, for_up = product(for_narrow.T, rows.T), product(narrow.T, gradient.T).T
        return for_rows, for_plus, None, for_down, for_up, None


def lora_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


def lora_parts(layer: Any) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Return a LoRA layer's A matrix, B matrix and scale."""
    [name] = layer.active_adapters
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
