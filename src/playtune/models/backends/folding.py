"""Stops a small LoRA update from being rounded away when Unsloth merges it for vLLM.

For sampling, Unsloth merges ("folds") the adapter into the model's 16-bit weights.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from playtune.models.prefix_tree.projections import lora_parts

_ROWS = 512  # About this many rows of a weight are used to estimate the size of its columns.
_TYPICAL_WEIGHT = 0.02
_NEARLY_WHOLE = 1.01  # A gain below this is too close to 1 to be worth applying.


class FoldingGains:
    """Scales the adapter up while it is merged, to make up for rounding.

    A change to a 16-bit weight is lost if it is less than half the gap to the next 16-bit value.
    vLLM's own LoRA support does not help, because it adds to 16-bit outputs and loses as much. So
    the adapter is multiplied by a gain, chosen so that the change that survives rounding equals the
    true change on average.

    Each input column has its own gain, because the columns with small weights lose the least and
    matter the most.
    """

    @torch.no_grad()
    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers, weights = layers, [layer.base_layer.weight for layer in layers]
        self._sizes = [_column_sizes(weight[:: max(len(weight) // _ROWS, 1)]) for weight in weights]
        self._kept, self._gains = (
            table.to(weights[0].device) for table in _simulate(weights[0].dtype)
        )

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
        # This is the root mean square of each column of the change, computed without building the
        # change's full matrix.
        changes = scale * ((up.T @ up @ down * down).sum(dim=0).clamp(min=0) / len(up)).sqrt()
        return self._gains[torch.bucketize(changes / sizes, self._kept[:-1])]


def _column_sizes(weight: torch.Tensor) -> torch.Tensor:
    return weight.float().abs().median(dim=0).values


def _simulate(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Simulate rounding, with normally distributed weights and changes of many sizes.

    Return the size of each change that survives, and the gain that leads to it. Sizes are fractions
    of the median absolute weight.
    """
    generator = torch.Generator().manual_seed(0)
    weights, directions = torch.randn(2, 2**16, generator=generator, device="cpu")
    weights = (_TYPICAL_WEIGHT * weights).to(dtype).float()
    median, sizes = (
        _column_sizes(weights),
        torch.finfo(dtype).eps * 2 ** (torch.arange(-96, 49) / 16),
    )
    changes = ((weights + share * median * directions).to(dtype) - weights for share in sizes)
    kept = (
        torch.stack([change @ directions for change in changes])
        / (directions @ directions)
        / median
    )
    return kept, torch.where(sizes / kept < _NEARLY_WHOLE, 1, sizes / kept)
