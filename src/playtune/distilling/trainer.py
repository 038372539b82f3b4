"""The distillation stage. TRL's own trainers for it have no anchor, gold store or CPU path."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from playtune.backends.base import Backend
from playtune.config.settings import Distill
from playtune.distilling.answers import is_looping, repetition_ratio, rows_of, turns_of
from playtune.distilling.divergences import TopK
from playtune.distilling.losses import OnPolicyLoss, gold_parts
from playtune.distilling.readings import read
from playtune.distilling.teachers import Teacher
from playtune.games.types import Episode, Turn
from playtune.model.rows import Row
from playtune.training.loss import mismatch_scalars
from playtune.training.rollout import episode_scalars
from playtune.training.sft import SupervisedTrainer
from playtune.training.trainer import OnStep


class DistillTrainer(SupervisedTrainer):
    def __init__(
        self,
        backend: Backend,
        stage: Distill,
        teacher: Teacher,
        sample: Callable[[int], list[Episode]],
        gold: Callable[[int], tuple[list[Row], list[TopK]]],
        folder: Path,
        on_step: OnStep,
    ) -> None:
        super().__init__(backend, stage, folder, on_step)
        self._stage, self._teacher, self._sample, self._gold = stage, teacher, sample, gold
        self._anchor = backend.snapshot() if stage.anchor_weight else None

    def chunk_losses(self, step: int) -> Iterator[torch.Tensor]:
        share = self._stage.gold_weight_at(step)
        self.scalars, self.samples = {"gold_lambda": share, "tokens": 0, "gold_tokens": 0}, 0
        if share < 1:
            yield from self._on_policy(self._sample(step), 1 - share)
        if share > 0:
            yield from self._on_gold(*self._gold(step), share)
        if not (self.scalars["tokens"] or share):
            # A zero gradient is still a gradient: the optimizer and the fp16 scaler expect one.
            self.scalars["rollout/useful_rows"] = 0
            yield 0 * torch.stack([each.sum() for each in self.backend.live.values()]).sum()

    def _on_policy(self, episodes: list[Episode], share: float) -> Iterator[torch.Tensor]:
        turns = turns_of(episodes)
        kept = [turn for turn in turns if not (turn.truncated and self._stage.drop_truncated)]
        tokens = sum(len(turn.answer_ids) for turn in kept)
        self.samples += len(episodes)
        self.scalars |= episode_scalars(episodes) | _answer_scalars(turns)
        self.scalars |= {"tokens": tokens, "dropped_truncated": len(turns) - len(kept)}
        if not kept:
            return
        # Identical answers have identical losses, so one row stands for all.
        copies = Counter((turn.prompt_ids, turn.answer_ids) for turn in kept)
        distinct = list({(turn.prompt_ids, turn.answer_ids): turn for turn in kept}.values())
        rows = [replace(row, copies=copies[row.prompt, row.answer]) for row in rows_of(distinct)]
        with self.backend.stopwatch.part("reference"):
            anchor = read(self.backend, self._anchor, rows) if self._anchor else None
            loss = OnPolicyLoss(self._stage, self._teacher.read(distinct), anchor)
        self.backend.train_mode()
        for part in loss.parts(self.backend, rows):
            yield part * share / tokens
        self.scalars |= {name: float(total) / tokens for name, total in loss.sums.items()}
        if rows[0].sampler_logprobs:
            self.scalars |= mismatch_scalars(loss.rows, loss.logprobs)

    def _on_gold(self, rows: list[Row], tops: list[TopK], share: float) -> Iterator[torch.Tensor]:
        tokens, total = sum(len(row.answer) for row in rows), 0.0
        self.samples += len(rows)
        self.backend.train_mode()
        for part in gold_parts(self.backend, rows, tops):
            total += float(part.detach())
            yield part * share / tokens
        self.scalars |= {"gold_loss": total / tokens, "gold_tokens": tokens}

    def answer_logprobs(self, rows: Sequence[Row]) -> list[float]:
        odds = read(self.backend, None, rows).of(range(len(rows)))
        tokens = torch.tensor([[token] for row in rows for token in row.answer])
        chosen = (odds.logprobs(tile).cpu().gather(1, tokens[tile]) for tile in odds.tiles())
        return torch.cat(list(chosen)).flatten().tolist()

    def carried(self) -> dict[str, Any]:
        return super().carried() | {"anchor": self._anchor}

    def take_up(self, carried: dict[str, Any]) -> None:
        super().take_up(carried)
        self._anchor = carried["anchor"]


def _answer_scalars(turns: list[Turn]) -> dict[str, float]:
    return {
        "finish_rate": fmean(not turn.truncated for turn in turns),
        "comp_len": fmean(len(turn.answer_ids) for turn in turns),
        "rep_ratio": repetition_ratio(turns),
        "loop_rate": fmean(is_looping(turn.answer_ids) for turn in turns),
    }
