"""The losses in plain torch, and what GRPO logs about them. Unsloth's own give the same values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from playtune.config.settings import GRPO, SFT
from playtune.model.rows import Row

_RUNAWAY_RATIO = 3


@dataclass(frozen=True)
class Objective:
    stage: SFT | GRPO
    step_tokens: int
    """The answer tokens of the whole step, counted before rows were merged or left out."""

    @property
    def temperature(self) -> float:
        return self.stage.temperature if isinstance(self.stage, GRPO) else 1.0

    def loss(self, rows: Sequence[Row], logprobs: Sequence[torch.Tensor]) -> torch.Tensor:
        """These rows' part of the step's loss: cross-entropy for SFT, and DAPO for GRPO."""
        tokens = _Tokens(rows, torch.cat(list(logprobs)))
        if isinstance(self.stage, SFT):
            return -tokens.total(tokens.new) / self.step_tokens
        terms = torch.maximum(*tokens.surrogates(self.stage))
        if tokens.has_reference:
            terms = terms + self.stage.kl_weight * tokens.reference_kl()
        return tokens.total(terms) / self.step_tokens

    def advantages(self, rows: Sequence[Row], logprobs: torch.Tensor) -> torch.Tensor:
        """For each token, end to end, with its importance weight."""
        assert isinstance(self.stage, GRPO)
        return _Tokens(rows, logprobs).weighted_advantages(self.stage)


def policy_scalars(
    stage: GRPO, step_tokens: int, rows: Sequence[Row], logprobs: Sequence[torch.Tensor]
) -> dict[str, float]:
    """As docs/run-directory.md defines them."""
    tokens = _Tokens(rows, torch.cat(list(logprobs)).cpu().double())
    unclipped, clipped = tokens.surrogates(stage)
    runaway = (tokens.advantages < 0) & (tokens.ratio() > _RUNAWAY_RATIO)
    # A row that was left out would have added nothing to these.
    values = {
        "pg": tokens.total(torch.maximum(unclipped, clipped)) / step_tokens,
        "actor/pg_clipfrac": tokens.total(clipped > unclipped) / step_tokens,
        "actor/pg_clipfrac_lower": tokens.total(runaway) / step_tokens,
    }
    values["actor/ppo_kl"] = tokens.mean(-tokens.ratio().log())
    if tokens.has_reference:
        values["kl"] = tokens.mean(tokens.reference_kl())
    mismatch = mismatch_scalars(rows, logprobs) if rows[0].sampler_logprobs else {}
    if mismatch and stage.importance_cap:
        values["mismatch/truncated"] = tokens.mean(
            tokens.sampler_gap().exp() > stage.importance_cap
        )
    return {f"train/{name}": float(value) for name, value in values.items()} | mismatch


def mismatch_scalars(rows: Sequence[Row], logprobs: Sequence[torch.Tensor]) -> dict[str, float]:
    tokens = _Tokens(rows, torch.cat(list(logprobs)).cpu().double())
    gap = tokens.sampler_gap()
    values = {
        "kl": tokens.mean(-gap),
        "k3_kl": tokens.mean(gap.expm1() - gap),
        "ess": tokens.mean(gap.exp()) ** 2 / tokens.mean((2 * gap).exp()),
    }
    return {f"train/mismatch/{name}": float(value) for name, value in values.items()}


class _Tokens:
    """The answer tokens of some rows, end to end."""

    def __init__(self, rows: Sequence[Row], new: torch.Tensor) -> None:
        self._rows, self.new = rows, new
        self.copies = new.new_tensor([row.copies for row in rows for _ in row.answer])
        self.advantages = new.new_tensor([row.advantage for row in rows for _ in row.answer])
        self.old = self.joined("old_logprobs") if rows[0].old_logprobs else new.detach()
        self.has_reference = bool(rows[0].reference_logprobs)

    def joined(self, field: str) -> torch.Tensor:
        return self.new.new_tensor([value for row in self._rows for value in getattr(row, field)])

    def total(self, values: torch.Tensor) -> torch.Tensor:
        return (values * self.copies).sum()

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self.total(values) / self.copies.sum()

    def ratio(self) -> torch.Tensor:
        return (self.new - self.old).clamp(-20, 20).exp()

    def sampler_gap(self) -> torch.Tensor:
        return (self.old - self.joined("sampler_logprobs")).clamp(-20, 20)

    def weighted_advantages(self, stage: GRPO) -> torch.Tensor:
        """Truncated importance sampling: the answers came from the sampler, not from the policy."""
        if not (stage.importance_cap and self._rows[0].sampler_logprobs):
            return self.advantages
        return self.advantages * self.sampler_gap().exp().clamp(max=stage.importance_cap)

    def surrogates(self, stage: GRPO) -> tuple[torch.Tensor, torch.Tensor]:
        """The unclipped and the clipped one. The loss is the larger."""
        ratio, advantages = self.ratio(), self.weighted_advantages(stage)
        clipped = ratio.clamp(1 - stage.clip_low, 1 + stage.clip_high)
        return -advantages * ratio, -advantages * clipped

    def reference_kl(self) -> torch.Tensor:
        """The k3 estimator, with the bounds that Unsloth uses."""
        gap = (self.joined("reference_logprobs") - self.new).clamp(-20, 20)
        return (gap.exp() - gap - 1).clamp(max=10)
