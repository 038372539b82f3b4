"""Faster forward passes for PEFT's LoRA layers on a CPU. The layers themselves stay as they are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

Forward = Callable[[torch.Tensor], torch.Tensor]

_FEW_ROWS = 128


def lean_for_training(model: Any) -> AbstractContextManager[None]:
    layers = model.get_decoder().layers
    mlps = [layer.mlp for layer in layers if isinstance(layer.mlp.down_proj, LoraLayer)]
    return _replacing(
        {layer: partial(_lean, layer) for layer in lora_layers(model)}
        | {mlp: partial(_lean_mlp, mlp) for mlp in mlps}
    )


def folded_for_sampling(model: Any) -> AbstractContextManager[None]:
    """The adapter must not change inside."""
    return _replacing({layer: _folded(layer) for layer in lora_layers(model)})


@contextmanager
def _replacing(forwards: Mapping[Any, Forward]) -> Iterator[None]:
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def _lean(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return _widen(layer, inputs, _narrow(layer, inputs))


def _lean_mlp(mlp: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Keeps two of its four wide tensors for the backward pass; the others are quickly remade."""

    def activate(gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        product = mlp.act_fn(gate) * up
        return product, _narrow(mlp.down_proj, product)

    wide = mlp.gate_proj(inputs), mlp.up_proj(inputs)
    product, narrow = checkpoint(activate, *wide, use_reentrant=False, preserve_rng_state=False)
    return _widen(mlp.down_proj, product, narrow)


def _narrow(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    down, _, scale = lora_parts(layer)
    return linear(inputs.flatten(0, -2), down.to(inputs.dtype)) * scale


def _widen(layer: Any, inputs: torch.Tensor, narrow: torch.Tensor) -> torch.Tensor:
    """Adds LoRA's part in place, where PEFT makes three more tensors of the output's size."""
    base, (_, up, _) = layer.base_layer, lora_parts(layer)
    outputs = linear(inputs.flatten(0, -2), base.weight, base.bias)
    return outputs.addmm_(narrow, up.to(narrow.dtype).T).view(*inputs.shape[:-1], -1)


def _folded(layer: Any) -> Forward:
    """Adds LoRA to a copy of the weights, since taking it out again would leave rounding."""
    base = layer.base_layer
    if base.weight.dtype != torch.float32:  # 16 bits would round a young adapter away
        return partial(_lean, layer)

    @cache  # on first use: a turn whose answers are all remembered runs no layer
    @torch.no_grad()
    def weight() -> torch.Tensor:
        down, up, scale = lora_parts(layer)
        return torch.addmm(base.weight, up, down, alpha=scale)

    return lambda inputs: _project(weight(), base.bias, inputs)


def _project(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.flatten(0, -2)
    if len(rows) > _FEW_ROWS:
        return linear(inputs, weight, bias)
    # With few rows, BLAS is up to twice as fast when the weights come first.
    outputs = (weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


def lora_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


def lora_parts(layer: Any) -> tuple[torch.Tensor, torch.Tensor, float]:
    """A, B and the scale."""
    [name] = layer.active_adapters
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
