"""Snapshots of the trained weights, which players and checkpoints swap in temporarily."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

Weights = dict[str, torch.Tensor]
Seats = dict[int, Weights]
"""Adapters by seat, for the seats that have their own. Seat 0 plays with the live adapter."""


class LiveWeights:
    """Takes and restores snapshots of the live adapter, which is the one loaded in the model.

    Snapshots are kept outside PEFT, because a second PEFT adapter would turn off Unsloth's fastest
    sampling.
    """

    live: Weights
    """The adapter's parameters, under the names that PEFT stores them by."""

    def snapshot(self) -> Weights:
        return {
            name: parameter.detach().to("cpu", copy=True) for name, parameter in self.live.items()
        }

    @torch.no_grad()
    def restore(self, weights: Weights) -> None:
        for name, parameter in self.live.items():
            parameter.copy_(weights[name])

    @contextmanager
    def using(self, weights: Weights | None) -> Iterator[None]:
        """Swap `weights` into the live adapter until the block ends. None changes nothing."""
        if weights is None:
            yield
            return
        live = self.snapshot()
        self.restore(weights)
        try:
            yield
        finally:
            self.restore(live)


def lora_weights(model: torch.nn.Module) -> Weights:
    """Return the parameters of a model's LoRA adapter, under the names that PEFT stores them by."""
    parameters = model.named_parameters()
    return {name.replace(".default.", "."): value for name, value in parameters if ".lora_" in name}


def adapter_distance(weights: Weights, other: Weights | None = None) -> float:
    """Return the Euclidean distance of `weights` from `other`, or from zero if that is None."""
    parts = (
        [weight - other[name] for name, weight in weights.items()] if other else weights.values()
    )
    return float(torch.nn.utils.get_total_norm(parts))
