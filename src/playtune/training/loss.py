"""The SFT and GRPO losses for both backends, and the metrics that GRPO logs about its loss."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from playtune.config.settings import GRPO
from playtune.models.backends.base import BySample
from playtune.models.samples import Ids, Sample

_RUNAWAY_RATIO = 3


class Batch(NamedTuple):
    """The samples that one adapter trains on in a step."""

    samples: list[Sample]
    tokens: int
    """The number of answer tokens in the whole step, before samples were merged or left out."""

    def record_old_logprobs(self, logprobs: BySample) -> None:
        for index, values in logprobs.items():
            self.samples[index] = replace(self.samples[index], old_logprobs=tuple(values.tolist()))


def sft_loss(batch: Batch, logprobs: BySample) -> torch.Tensor:
    """Return the part of the batch's cross-entropy that comes from the samples in `logprobs`."""
    tokens = _Tokens([batch.samples[index] for index in logprobs], torch.cat([*logprobs.values()]))
    return -tokens.total(tokens.new) / batch.tokens


def policy_loss(batch: Batch, logprobs: BySample, stage: GRPO) -> torch.Tensor:
    """Return the part of the batch's DAPO loss that comes from the samples in `logprobs`."""
    tokens = _Tokens([batch.samples[index] for index in logprobs], torch.cat([*logprobs.values()]))
    terms = torch.maximum(*tokens.surrogates(stage))
    if tokens.has_reference:
        terms = terms + stage.kl_weight * tokens.reference_kl()
    return tokens.total(terms) / batch.tokens


def weighted_advantages(
    samples: Sequence[Sample], logprobs: torch.Tensor, stage: GRPO
) -> torch.Tensor:
    """Return each answer token's advantage times its importance weight, as one flat tensor."""
    return _Tokens(samples, logprobs).weighted_advantages(stage)


def policy_scalars(
    stage: GRPO, step_tokens: int, samples: Sequence[Sample], logprobs: Sequence[torch.Tensor]
) -> dict[str, float]:
    """Return the metrics of the policy loss, which docs/runs.md defines."""
    tokens = _Tokens(samples, torch.cat(list(logprobs)).cpu().double())
    unclipped, clipped = tokens.surrogates(stage)
    runaway = (tokens.advantages < 0) & (tokens.ratio() > _RUNAWAY_RATIO)
    # These divide by the whole step's tokens, since a sample that was left out would add nothing.
    values = {
        "pg": tokens.total(torch.maximum(unclipped, clipped)) / step_tokens,
        "actor/pg_clipfrac": tokens.total(clipped > unclipped) / step_tokens,
        "actor/pg_clipfrac_lower": tokens.total(runaway) / step_tokens,
    }
    values["actor/ppo_kl"] = tokens.mean(-tokens.ratio().log())
    if tokens.has_reference:
        values["kl"] = tokens.mean(tokens.reference_kl())
    mismatch = mismatch_scalars(samples, logprobs) if samples[0].sampler_logprobs else {}
    if mismatch and stage.importance_cap:
        values["mismatch/truncated"] = tokens.mean(
            tokens.sampler_gap().exp() > stage.importance_cap
        )
    return {f"train/{name}": float(value) for name, value in values.items()} | mismatch


def mismatch_scalars(
    samples: Sequence[Sample], logprobs: Sequence[torch.Tensor]
) -> dict[str, float]:
    tokens = _Tokens(samples, torch.cat(list(logprobs)).cpu().double())
    gap = tokens.sampler_gap()
    values = {
        "kl": tokens.mean(-gap),
        "k3_kl": tokens.mean(gap.expm1() - gap),
        "ess": tokens.mean(gap.exp()) ** 2 / tokens.mean((2 * gap).exp()),
    }
    return {f"train/mismatch/{name}": float(value) for name, value in values.items()}


class _Tokens:
    """The answer tokens of several samples, concatenated."""

    def __init__(self, samples: Sequence[Sample], new: torch.Tensor) -> None:
        self._samples, self.new = samples, new
        self.copies = new.new_tensor([sample.copies for sample in samples for _ in sample.answer])
        self.advantages = new.new_tensor(
            [sample.advantage for sample in samples for _ in sample.answer]
        )
        self.old = self.joined("old_logprobs") if samples[0].old_logprobs else new.detach()
        self.has_reference = bool(samples[0].reference_logprobs)

    def joined(self, field: str) -> torch.Tensor:
        return self.new.new_tensor(
            [value for sample in self._samples for value in getattr(sample, field)]
        )

    def total(self, values: torch.Tensor) -> torch.Tensor:
        return (values * self.copies).sum()

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self.total(values) / self.copies.sum()

    def ratio(self) -> torch.Tensor:
        return (self.new - self.old).clamp(-20, 20).exp()

    def sampler_gap(self) -> torch.Tensor:
        return (self.old - self.joined("sampler_logprobs")).clamp(-20, 20)

    def weighted_advantages(self, stage: GRPO) -> torch.Tensor:
        """Return the advantages, weighted by truncated importance sampling if that is on.

        The weights correct for the difference between the sampler's probabilities and the
        trainer's.
        """
        if not (stage.importance_cap and self._samples[0].sampler_logprobs):
            return self.advantages
        return self.advantages * self.sampler_gap().exp().clamp(max=stage.importance_cap)

    def surrogates(self, stage: GRPO) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the unclipped and the clipped surrogate loss.

        The loss is the larger of the two.
        """
        ratio, advantages = self.ratio(), self.weighted_advantages(stage)
        clipped = ratio.clamp(1 - stage.clip_low, 1 + stage.clip_high)
        return -advantages * ratio, -advantages * clipped

    def reference_kl(self) -> torch.Tensor:
        """Return the k3 estimate of each token's KL from the reference, bounded as in Unsloth."""
        gap = (self.joined("reference_logprobs") - self.new).clamp(-20, 20)
        return (gap.exp() - gap - 1).clamp(max=10)


def needed_samples(stage: GRPO, samples: Sequence[Sample]) -> list[Sample]:
    """Return fewer samples that give the same gradient.

    Identical samples are merged. Samples with zero advantage are left out, unless there is a KL
    term.
    """
    # The loss is linear in the advantage, except that clipping treats its two signs differently.
    can_clip = stage.updates_per_rollout > 1
    identical: dict[tuple[Ids, Ids, int], list[Sample]] = defaultdict(list)
    for sample in samples:
        sign = (sample.advantage > 0) - (sample.advantage < 0)
        identical[sample.prompt, sample.answer, sign if can_clip else 0].append(sample)
    merged = [
        replace(
            copies[0], advantage=_mean([sample.advantage for sample in copies]), copies=len(copies)
        )
        for copies in identical.values()
    ]
    return merged if stage.kl_weight else [sample for sample in merged if sample.advantage]


def _mean(advantages: Sequence[float]) -> float:
    """Return the mean advantage, or exactly zero if the advantages cancel up to rounding."""
    total = math.fsum(advantages)
    return total / len(advantages) if abs(total) > 1e-12 * max(map(abs, advantages)) else 0.0
