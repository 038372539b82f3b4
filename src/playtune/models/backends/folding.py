"""Keeps a young adapter in the 16-bit weights that Unsloth folds it into for vLLM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from playtune.models.prefix_tree.projections import lora_parts

_ROWS = 512  # of a weight give its columns' sizes
_TYPICAL_WEIGHT = 0.02
_NEARLY_WHOLE = 1.01  # a gain that is not worth applying


class FoldingGains:
    """A change under half the weights' spacing rounds to nothing.

    vLLM's own LoRA is no cure: it adds to 16-bit outputs, and loses as much. So the adapter is
    scaled up until what survives the rounding is, on average, the true change. Each input column
    has a gain of its own: those with small weights lose the least and matter the most.
    """

    @torch.no_grad()
    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers, weights = layers, [layer.base_layer.weight for layer in layers]
        self._sizes = [_column_sizes(each[:: max(len(each) // _ROWS, 1)]) for each in weights]
        self._kept, self._gains = (e.to(weights[0].device) for e in _simulate(weights[0].dtype))

    @contextmanager
    def applied(self) -> Iterator[None]:
        originals = [(down := lora_parts(layer)[0], down.data) for layer in self._layers]
        try:
            for layer, sizes, (down, data) in zip(
                self._layers, self._sizes, originals, strict=True
            ):
                down.data = data * self._gains_of(layer, sizes)
            yield
        finally:
            for down, data in originals:
                down.data = data

    @torch.no_grad()
    def _gains_of(self, layer: Any, sizes: torch.Tensor) -> torch.Tensor:
        down, up, scale = lora_parts(layer)
        # The root mean square of each column of the change, without the change itself.
        changes = scale * ((up.T @ up @ down * down).sum(dim=0).clamp(min=0) / len(up)).sqrt()
        return self._gains[torch.bucketize(changes / sizes, self._kept[:-1])]


def _column_sizes(weight: torch.Tensor) -> torch.Tensor:
    return weight.float().abs().median(dim=0).values


def _simulate(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """For normal weights and changes: sizes of change that survive, and the gain behind each.

    A size is a share of the median weight.
    """
    generator = torch.Generator().manual_seed(0)
    weights, directions = torch.randn(2, 2**16, generator=generator, device="cpu")
    weights = (_TYPICAL_WEIGHT * weights).to(dtype).float()
    median, made = (
        _column_sizes(weights),
        torch.finfo(dtype).eps * 2 ** (torch.arange(-96, 49) / 16),
    )
    changes = ((weights + share * median * directions).to(dtype) - weights for share in made)
    kept = torch.stack([each @ directions for each in changes]) / (directions @ directions) / median
    return kept, torch.where(made / kept < _NEARLY_WHOLE, 1, made / kept)
