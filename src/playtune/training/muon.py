"""The Muon optimizer (Jordan et al., 2024), with all matrices of one shape updated as a batch.

torch's Muon updates matrices one by one in bf16. LoRA has hundreds of small matrices, which would
take half a second per step on a processor without bf16 instructions.
"""

from collections import defaultdict
from typing import Any

import torch


class Muon(torch.optim.Muon):
    def __init__(self, weights: list[torch.Tensor], learning_rate: float, momentum: float) -> None:
        super().__init__(weights, learning_rate, weight_decay=0.0, momentum=momentum)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                updates = torch.stack(
                    [self._nesterov(weight, group["momentum"]) for weight in weights]
                )
                # This matches the update's root mean square to AdamW's (Liu et al., 2025).
                rate = group["lr"] * 0.2 * max(shape) ** 0.5
                torch._foreach_sub_(weights, _orthogonal(updates, group).unbind(), alpha=rate)

    def _nesterov(self, weight: Any, momentum: float) -> torch.Tensor:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        mean = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
        return torch.lerp(weight.grad, mean, momentum)


def _orthogonal(matrices: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """Move each matrix's singular values towards 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT, group).mT
    a, b, c = group["ns_coefficients"]
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
