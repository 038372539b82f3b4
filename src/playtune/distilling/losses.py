"""A distillation step's two losses, a pass at a time. Each notes the sums that are logged."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from playtune.backends.base import Backend
from playtune.config.settings import Distill
from playtune.distilling.divergences import TopK, gold_kl, kl, sampled_kl
from playtune.distilling.readings import Reading
from playtune.distilling.tiles import Predictions, tiled_loss
from playtune.model.rows import Row


class OnPolicyLoss:
    """KL(student || teacher) + anchor_weight * KL(student || anchor), summed over tokens."""

    def __init__(self, stage: Distill, teacher: Reading, anchor: Reading | None) -> None:
        self._is_sampled = stage.loss == "sampled"
        self._targets = {"reverse_kl": (1.0, teacher)}
        if anchor:
            self._targets["anchor_kl"] = stage.anchor_weight, anchor
        self.sums: dict[str, torch.Tensor | float] = dict.fromkeys(self._targets, 0.0)
        self.rows: list[Row] = []
        self.logprobs: list[torch.Tensor] = []
        """The student's, of the answers of `rows`, end to end."""

    def parts(self, backend: Backend, rows: Sequence[Row]) -> Iterator[torch.Tensor]:
        # Models of one family may pad their vocabulary to different sizes.
        size = min(len(backend.head), *(len(each.head) for _, each in self._targets.values()))
        for indices, states in backend.answer_states(rows):
            own = [rows[index] for index in indices]
            self.rows += own
            others = {name: each.of(indices, size) for name, (_, each) in self._targets.items()}
            tokens = torch.tensor([[token] for row in own for token in row.answer])
            copies = torch.tensor([row.copies for row in own for _ in row.answer])
            loss = partial(self._tile, others, tokens.to(states.device), copies.to(states.device))
            yield tiled_loss(Predictions(states, backend.head[:size]), loss)

    def _tile(
        self,
        others: dict[str, Predictions],
        tokens: torch.Tensor,
        copies: torch.Tensor,
        tile: slice,
        student: torch.Tensor,
    ) -> torch.Tensor:
        chosen = student.gather(1, tokens[tile])[:, 0]
        self.logprobs.append(chosen.detach())
        total = student.new_zeros(())
        for name, (weight, _) in self._targets.items():
            other = others[name].logprobs(tile)
            if self._is_sampled:
                terms = sampled_kl(chosen, other.gather(1, tokens[tile])[:, 0])
            else:
                terms = kl(student, other)
            term = (terms * copies[tile]).sum()
            self.sums[name] += term.detach()
            total = total + weight * term
        return total


def gold_parts(
    backend: Backend, rows: Sequence[Row], tops: Sequence[TopK]
) -> Iterator[torch.Tensor]:
    """The forward KL along the teacher's own answers, summed over tokens."""
    for indices, states in backend.answer_states(rows):
        columns = zip(*(tops[index] for index in indices), strict=True)
        top = TopK(*(torch.cat(each).to(states.device) for each in columns))
        yield tiled_loss(Predictions(states, backend.head), partial(_gold_tile, top))


def _gold_tile(top: TopK, tile: slice, student: torch.Tensor) -> torch.Tensor:
    return gold_kl(TopK(*(each[tile] for each in top)), student).sum()
