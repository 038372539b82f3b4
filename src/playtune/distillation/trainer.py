"""The distillation trainer. Those of TRL have no anchor, gold store or CPU path."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from playtune.config.settings import Distill
from playtune.distillation.answers import repetition_ratio, samples_of, turns_of
from playtune.distillation.losses import OnPolicyLoss, TopK, gold_parts
from playtune.distillation.teachers import Teacher
from playtune.distillation.tiles import read
from playtune.games.types import Episode, Turn
from playtune.models.backends.base import Backend
from playtune.models.samples import Sample
from playtune.training.loss import mismatch_scalars
from playtune.training.rollout import episode_scalars
from playtune.training.sft import SupervisedTrainer
from playtune.training.trainer import NO_HOOKS, Hooks
from playtune.utils.repetition import is_looping


class DistillTrainer(SupervisedTrainer):
    def __init__(
        self,
        backend: Backend,
        stage: Distill,
        teacher: Teacher,
        sample: Callable[[int], list[Episode]],
        gold: Callable[[int], tuple[list[Sample], list[TopK]]],
        folder: Path,
        hooks: Hooks = NO_HOOKS,
    ) -> None:
        super().__init__(backend, stage, folder, hooks)
        self._stage, self._teacher, self._sample, self._gold = stage, teacher, sample, gold
        self._anchor = backend.snapshot() if stage.anchor_weight else None

    def chunk_losses(self, step: int) -> Iterator[torch.Tensor]:
        share = self._stage.gold_weight_at(step)
        self.scalars, self.step_size = {"gold_lambda": share, "tokens": 0, "gold_tokens": 0}, 0
        if share < 1:
            episodes = self._sample(step)
            self.hooks.on_episodes(step, episodes)
            yield from self._on_policy(episodes, 1 - share)
        if share > 0:
            yield from self._on_gold(*self._gold(step), share)
        if not (self.scalars["tokens"] or share):
            # The optimizer and the fp16 scaler expect a gradient in every step, so yield a zero
            # one.
            self.scalars["rollout/useful_rows"] = 0
            yield 0 * torch.stack([weight.sum() for weight in self.backend.live.values()]).sum()

    def _on_policy(self, episodes: list[Episode], share: float) -> Iterator[torch.Tensor]:
        turns = turns_of(episodes)
        kept = [turn for turn in turns if not (turn.truncated and self._stage.drop_truncated)]
        tokens = sum(len(turn.answer_ids) for turn in kept)
        self.step_size += len(episodes)
        self.scalars |= episode_scalars(episodes) | _answer_scalars(turns)
        self.scalars |= {"tokens": tokens, "dropped_truncated": len(turns) - len(kept)}
        if not kept:
            return
        # Identical answers have identical losses, so one sample stands for all.
        copies = Counter((turn.prompt_ids, turn.answer_ids) for turn in kept)
        distinct = list({(turn.prompt_ids, turn.answer_ids): turn for turn in kept}.values())
        samples = [
            replace(sample, copies=copies[sample.prompt, sample.answer])
            for sample in samples_of(distinct)
        ]
        with self.backend.stopwatch.part("reference"):
            anchor = read(self.backend, self._anchor, samples) if self._anchor else None
            loss = OnPolicyLoss(self._stage, self._teacher.read(distinct), anchor)
        self.backend.train_mode()
        for part in loss.parts(self.scorer, samples):
            yield part * share / tokens
        self.scalars |= {name: float(total) / tokens for name, total in loss.sums.items()}
        if samples[0].sampler_logprobs:
            self.scalars |= mismatch_scalars(loss.samples, loss.logprobs)

    def _on_gold(
        self, samples: list[Sample], tops: list[TopK], share: float
    ) -> Iterator[torch.Tensor]:
        tokens, total = sum(len(sample.answer) for sample in samples), 0.0
        self.step_size += len(samples)
        self.backend.train_mode()
        for part in gold_parts(self.scorer, samples, tops):
            total += float(part.detach())
            yield part * share / tokens
        self.scalars |= {"gold_loss": total / tokens, "gold_tokens": tokens}

    def answer_logprobs(self, samples: Sequence[Sample]) -> list[float]:
        probs = read(self.backend, None, samples).of(range(len(samples)))
        tokens = torch.tensor([[token] for sample in samples for token in sample.answer])
        chosen = (probs.logprobs(tile).cpu().gather(1, tokens[tile]) for tile in probs.tiles())
        return torch.cat(list(chosen)).flatten().tolist()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"anchor": self._anchor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._anchor = state["anchor"]


def _answer_scalars(turns: list[Turn]) -> dict[str, float]:
    return {
        "finish_rate": fmean(not turn.truncated for turn in turns),
        "comp_len": fmean(len(turn.answer_ids) for turn in turns),
        "rep_ratio": repetition_ratio(turns),
        "loop_rate": fmean(is_looping(turn.answer_ids) for turn in turns),
    }
