"""The on-policy loss and the gold loss of distillation, and their per-token terms.

Each loss yields one part per forward pass. The per-token terms take log-probabilities. The
on-policy loss also keeps the sums that are logged.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from playtune.config.settings import Distill
from playtune.distillation.tiles import Predictions, Reading, tiled_loss
from playtune.models.backends.base import Scorer
from playtune.models.samples import Sample

_NOTHING = -1e4  # This stands for log 0. With minus infinity, 0 * log 0 would be NaN.


class TopK(NamedTuple):
    """A teacher's top-k tokens at each position, and the total log-probability of all others."""

    ids: torch.Tensor
    logprobs: torch.Tensor
    tail: torch.Tensor


class OnPolicyLoss:
    """KL(student || teacher) + anchor_weight * KL(student || anchor), summed over tokens."""

    def __init__(self, stage: Distill, teacher: Reading, anchor: Reading | None) -> None:
        self._is_sampled = stage.loss == "sampled"
        self._targets = {"reverse_kl": (1.0, teacher)}
        if anchor:
            self._targets["anchor_kl"] = stage.anchor_weight, anchor
        self.sums: dict[str, torch.Tensor | float] = dict.fromkeys(self._targets, 0.0)
        self.samples: list[Sample] = []
        self.logprobs: list[torch.Tensor] = []
        """The student's log-probabilities of the answer tokens of `samples`, in the same order."""

    def parts(self, scorer: Scorer, samples: Sequence[Sample]) -> Iterator[torch.Tensor]:
        # Models of one family may pad their vocabulary to different sizes.
        size = min(len(scorer.head), *(len(reading.head) for _, reading in self._targets.values()))
        for indices, states in scorer.answer_states(samples):
            batch = [samples[index] for index in indices]
            self.samples += batch
            others = {
                name: reading.of(indices, size) for name, (_, reading) in self._targets.items()
            }
            tokens = torch.tensor([[token] for sample in batch for token in sample.answer])
            copies = torch.tensor([sample.copies for sample in batch for _ in sample.answer])
            loss = partial(self._tile, others, tokens.to(states.device), copies.to(states.device))
            yield tiled_loss(Predictions(states, scorer.head[:size]), loss)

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
    scorer: Scorer, samples: Sequence[Sample], tops: Sequence[TopK]
) -> Iterator[torch.Tensor]:
    """Yield the forward KL on the teacher's answers, summed over the tokens of each pass."""
    for indices, states in scorer.answer_states(samples):
        columns = zip(*(tops[index] for index in indices), strict=True)
        top = TopK(*(torch.cat(column).to(states.device) for column in columns))
        yield tiled_loss(Predictions(states, scorer.head), partial(_gold_tile, top))


def _gold_tile(top: TopK, tile: slice, student: torch.Tensor) -> torch.Tensor:
    return gold_kl(TopK(*(column[tile] for column in top)), student).sum()


def kl(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return KL(first || second) at each position."""
    return (first.exp() * (first - second)).sum(dim=-1)


def sampled_kl(student: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Estimate the KL from the sampled token alone. The value and the gradient are unbiased."""
    return (student - other).detach() * (student - student.detach()).exp()


def top_k(logprobs: torch.Tensor, k: int) -> TopK:
    values, ids = logprobs.topk(min(k, logprobs.shape[-1]))
    return TopK(ids, values, _tail(logprobs, ids))


def gold_kl(teacher: TopK, student: torch.Tensor) -> torch.Tensor:
    """Return the forward KL with all tokens outside the top k merged into one.

    This is a lower bound on the KL over the full vocabulary.
    """
    ours = student.gather(-1, teacher.ids), _tail(student, teacher.ids)[..., None]
    theirs = teacher.logprobs, teacher.tail[..., None]
    return kl(torch.cat(theirs, dim=-1), torch.cat(ours, dim=-1))


def _tail(logprobs: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Return the total log-probability of the tokens outside `ids`.

    The tail is summed directly. When one token is nearly certain, 1 minus the top-k mass would be
    only rounding error.
    """
    return logprobs.scatter(-1, ids, _NOTHING).logsumexp(dim=-1)
