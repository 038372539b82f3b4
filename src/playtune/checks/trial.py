"""Trial steps at the longest lengths, and a trial of the sampler. The adapter is put back."""

import math
import random
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from playtune.backends.base import Backend, Weights, adapter_distance
from playtune.backends.device import device_arguments
from playtune.checks.findings import Findings
from playtune.checks.students import NOTHING_TO_LEARN
from playtune.config.settings import GRPO, SFT, Distill
from playtune.distilling.gold import no_gold
from playtune.distilling.teachers import Teacher
from playtune.distilling.trainer import DistillTrainer
from playtune.games.types import Episode, Turn
from playtune.model.rows import Answer, Ids, Request, Row
from playtune.sharing.tree import tree_size
from playtune.training.grpo import GameTrainer
from playtune.training.rollout import Rollout
from playtune.training.sft import WarmStartTrainer
from playtune.training.trainer import OwnSteps, Scalars

_SAMPLED_TOKENS = 8
_COMPARED_ANSWERS = 4
_NUDGES = (0.7, 2.8)
_NUDGED_LAYERS = 4
_MOST_FP16_STEPS = 12
_CLEAR_SHIFT = 0.2  # nats a token; 16-bit kernels differ by about a tenth of it
_LARGEST_GAP = 0.5


@dataclass(frozen=True)
class SamplerPace:
    """Seconds for a step's requests."""

    first_token: float
    later_token: float


class Trial:
    def __init__(self, backend: Backend, folder: Path, findings: Findings) -> None:
        self._backend, self._folder, self._findings = backend, folder, findings
        self._before = backend.snapshot()
        # A GPU's first step compiles kernels, and fp16 skips steps until its scale has settled.
        self._fewest_steps = 2 if backend.settings.backend == "gpu" else 1
        is_fp16 = device_arguments(backend.model).get("fp16")
        self._steps = _MOST_FP16_STEPS if is_fp16 else self._fewest_steps
        self._logged: list[Scalars] = []

    def sft_step(self, stage: SFT, rows: list[Row]) -> float:
        """Returns the seconds for each distinct token."""
        stage = stage.model_copy(update={"steps": self._steps, "warmup_steps": 0})
        batches = [rows] * self._steps
        return self._train(
            WarmStartTrainer(self._backend, stage, batches, self._folder, self._note), rows
        )

    def _long_answers(self, stage: GRPO | Distill, prompt: Ids) -> tuple[list[Row], list[Episode]]:
        """Enough of the longest ones to fill a pass."""
        settings, dice = self._backend.settings, random.Random(0)
        length = settings.max_answer_tokens
        count = min(max(settings.token_budget // length, 2), stage.groups * stage.group_size)
        words = sorted(set(prompt) - self._backend.chat.tokenizer.added_tokens_decoder.keys())
        rows = [Row(prompt, tuple(dice.choices(words, k=length))) for _ in range(count)]
        turns = [Turn([], "", prompt, row.answer) for row in rows]
        return rows, [Episode(score=0, split="train", seed=0, seat=0, turns=(t,)) for t in turns]

    def distill_step(self, stage: Distill, teacher: Teacher, prompt: Ids) -> float:
        """Returns the seconds for each token."""
        rows, episodes = self._long_answers(stage, prompt)
        stage = stage.model_copy(update={"steps": self._steps, "warmup_steps": 0, "gold_weight": 0})
        trainer = DistillTrainer(
            self._backend, stage, teacher, lambda _: episodes, no_gold, self._folder, self._note
        )
        return self._train(trainer, rows)

    def grpo_step(self, stage: GRPO, prompt: Ids) -> float:
        """Returns the seconds for each token."""
        rows, episodes = self._long_answers(stage, prompt)
        stage = stage.model_copy(
            update={"steps": self._steps, "warmup_steps": 0, "updates_per_rollout": 1}
        )
        rewards, targets = np.arange(len(rows), dtype=float)[None] ** 2, [(prompt, 1.0)]
        rollout = Rollout(stage, episodes, {}, rewards, value_targets=targets)
        return self._train(
            GameTrainer(self._backend, stage, lambda _: rollout, self._folder, self._note), rows
        )

    def sampler(self, stage: GRPO | Distill, prompts: Sequence[Ids]) -> SamplerPace:
        """A fresh LoRA equals its base, so it is nudged until the model plainly differs.

        It comes after the stage's trial step, whose trainer it uses.
        """
        requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
        # First as it is, so that a sampler that keeps old work has some to keep.
        _, first_token = self._sample(stage, requests, self._before, 1)
        for nudge in _NUDGES:
            nudged = _nudged(self._before, nudge)
            answers, seconds = self._sample(stage, requests, nudged, _SAMPLED_TOKENS)
            rows = [Row(*each) for each in zip(prompts, (ids for ids, _ in answers), strict=True)]
            new, old = (
                self._logprobs(rows[:_COMPARED_ANSWERS], weights)
                for weights in (nudged, self._before)
            )
            if _gap(new, old) > _CLEAR_SHIFT:
                sampled = [value for each in answers[:_COMPARED_ANSWERS] for value in each.logprobs]
                self._judge_sampler(_gap(sampled, new), _gap(sampled, old))
                break
        else:
            message = "The sampler could not be tried: no trial change altered the model clearly."
            self._findings.warn("sampler", f"{message} Watch train/mismatch/k3_kl.")
        longest = max(len(answer.ids) for answer in answers)
        return SamplerPace(first_token, max(seconds - first_token, 0) / max(longest - 1, 1))

    def _judge_sampler(self, from_new: float, from_old: float) -> None:
        if not from_new < min(from_old / 2, _LARGEST_GAP):
            fault = (
                "is ignoring adapter updates" if from_old < from_new / 2 else "is another policy"
            )
            self._findings.report(
                "sampler",
                f"The sampler {fault}: after a trial change, its log-probabilities are "
                f"{from_new:.3f} from the changed adapter's and {from_old:.3f} from the old one's. "
                "Run doctor; on a GPU, try --set sampler=model.",
            )

    def _sample(
        self, stage: GRPO | Distill, requests: list[Request], weights: Weights, max_tokens: int
    ) -> tuple[list[Answer], float]:
        began = time.perf_counter()
        limit = min(max_tokens, self._backend.settings.max_answer_tokens)
        temperature = stage.temperature if isinstance(stage, GRPO) else 1.0
        with self._backend.player(temperature, weights, limit) as player:
            answers = player.sample(requests)
        return answers, time.perf_counter() - began

    def _logprobs(self, rows: list[Row], weights: Weights) -> list[float]:
        with self._backend.using(weights):
            return self._trainer.answer_logprobs(rows)

    def _note(self, step: int, scalars: Scalars) -> None:
        self._logged.append(scalars)
        if step >= self._fewest_steps and scalars["train/accepted"]:
            self._trainer.control.should_training_stop = True

    def _train(self, trainer: OwnSteps, rows: list[Row]) -> float:
        self._trainer = trainer
        try:
            trainer.take_steps()
            moved = adapter_distance(self._backend.snapshot(), self._before)
        finally:
            self._backend.restore(self._before)
        last = self._logged[-1]
        if not math.isfinite(last["grad_norm"]):
            message = (
                "A trial step's gradient was not finite. If a real one is skipped too, run doctor."
            )
            self._findings.warn("non_finite", message)
        elif last.get("reverse_kl") == 0:
            self._findings.report("no_update", NOTHING_TO_LEARN)
        elif not (moved and last["grad_norm"]):
            self._findings.report(
                "no_update",
                f"A trial step did not train the adapter: its gradient was {last['grad_norm']:g} "
                f"and it moved by {moved:g}. Check learning_rate, then run doctor.",
            )
        return last["step_time_ms"] / 1000 / tree_size([row.inputs for row in rows])


def _nudged(weights: Weights, size: float) -> Weights:
    """Few matrices, since Unsloth keeps a copy of each weight that it cannot fold in exactly."""
    dice = torch.Generator().manual_seed(0)
    names = [name for name in weights if re.search(r"o_proj.(lora_B|weight)", name)] or list(
        weights
    )
    chosen = names[:: -max(len(names) // _NUDGED_LAYERS, 1)][:_NUDGED_LAYERS]
    return weights | {
        name: weights[name] + size * torch.randn(weights[name].shape, generator=dice)
        for name in chosen
    }


def _gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(ours, theirs, strict=True))
