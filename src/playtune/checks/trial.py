"""Runs trial steps at the longest lengths and tests the sampler, then restores the adapter."""

import math
import random
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from playtune.checks.findings import Findings
from playtune.checks.watchdog import NOTHING_TO_LEARN
from playtune.config.settings import GRPO, SFT, Distill
from playtune.distillation.gold import no_gold
from playtune.distillation.teachers import Teacher
from playtune.distillation.trainer import DistillTrainer
from playtune.games.types import Episode, Turn
from playtune.models.backends.base import Backend
from playtune.models.backends.device import device_arguments
from playtune.models.samples import Completion, Ids, Request, Sample
from playtune.models.weights import Weights, adapter_distance
from playtune.training.grpo import GameGRPOTrainer
from playtune.training.rollout import Rollout
from playtune.training.sft import WarmStartTrainer
from playtune.training.trainer import Hooks, Scalars, StepMixin

_SAMPLED_TOKENS = 8
_COMPARED_ANSWERS = 4
_NUDGES = (0.7, 2.8)
_NUDGED_LAYERS = 4
_MOST_FP16_STEPS = 12
_CLEAR_SHIFT = 0.2  # This is in nats per token. Kernels in 16 bits differ by about a tenth of it.
_LARGEST_GAP = 0.5


class Trial:
    def __init__(self, backend: Backend, folder: Path, findings: Findings) -> None:
        self._backend, self._folder, self._findings = backend, folder, findings
        self._before = backend.snapshot()
        # A GPU's first step compiles kernels, and fp16 skips steps until its loss scale settles.
        self._fewest_steps = 2 if backend.spec.backend == "gpu" else 1
        is_fp16 = device_arguments(backend.model).get("fp16")
        self._steps = _MOST_FP16_STEPS if is_fp16 else self._fewest_steps
        self._logged: list[Scalars] = []
        self._hooks = Hooks(after_update=self._note)

    def sft_step(self, stage: SFT, samples: list[Sample]) -> None:
        stage = stage.model_copy(update={"steps": self._steps, "warmup_steps": 0})
        batches = [samples] * self._steps
        self._train(WarmStartTrainer(self._backend, stage, batches, self._folder, self._hooks))

    def _long_answers(self, stage: GRPO | Distill, prompt: Ids) -> list[Episode]:
        """Make enough random answers of the maximum length to fill one forward pass."""
        settings, rng = self._backend.spec, random.Random(0)
        length = settings.max_answer_tokens
        count = min(max(settings.token_budget // length, 2), stage.groups * stage.group_size)
        tokens = sorted(set(prompt) - self._backend.chat.tokenizer.added_tokens_decoder.keys())
        turns = [Turn([], "", prompt, tuple(rng.choices(tokens, k=length))) for _ in range(count)]
        return [Episode(score=0, split="train", seed=0, seat=0, turns=(t,)) for t in turns]

    def distill_step(self, stage: Distill, teacher: Teacher, prompt: Ids) -> None:
        episodes = self._long_answers(stage, prompt)
        stage = stage.model_copy(update={"steps": self._steps, "warmup_steps": 0, "gold_weight": 0})
        trainer = DistillTrainer(
            self._backend, stage, teacher, lambda _: episodes, no_gold, self._folder, self._hooks
        )
        self._train(trainer)

    def grpo_step(self, stage: GRPO, prompt: Ids) -> None:
        episodes = self._long_answers(stage, prompt)
        stage = stage.model_copy(
            update={"steps": self._steps, "warmup_steps": 0, "updates_per_rollout": 1}
        )
        rewards, targets = np.arange(len(episodes), dtype=float)[None] ** 2, [(prompt, 1.0)]
        rollout = Rollout(stage, episodes, {}, rewards, value_targets=targets)
        self._train(
            GameGRPOTrainer(self._backend, stage, lambda _: rollout, self._folder, self._hooks)
        )

    def sampler(self, stage: GRPO | Distill, prompts: Sequence[Ids]) -> None:
        """Check that the sampler follows changes to the adapter.

        A fresh LoRA equals its base model, so noise is added until the predictions clearly differ.
        Call this after the stage's trial step, because it uses that step's trainer.
        """
        requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
        # Sample with the unchanged adapter first, so that a stale cache would show up below.
        self._sample(stage, requests, self._before, 1)
        for nudge in _NUDGES:
            nudged = _nudged(self._before, nudge)
            answers = self._sample(stage, requests, nudged, _SAMPLED_TOKENS)
            samples = [
                Sample(*pair) for pair in zip(prompts, (ids for ids, _ in answers), strict=True)
            ]
            new, old = (
                self._logprobs(samples[:_COMPARED_ANSWERS], weights)
                for weights in (nudged, self._before)
            )
            if _gap(new, old) > _CLEAR_SHIFT:
                sampled = [
                    value for answer in answers[:_COMPARED_ANSWERS] for value in answer.logprobs
                ]
                self._judge_sampler(_gap(sampled, new), _gap(sampled, old))
                break
        else:
            message = (
                "The sampler could not be tried: no trial change to the adapter clearly altered "
                "the predictions."
            )
            self._findings.warn("sampler", f"{message} Watch train/mismatch/k3_kl.")

    def _judge_sampler(self, from_new: float, from_old: float) -> None:
        if not from_new < min(from_old / 2, _LARGEST_GAP):
            fault = (
                "is ignoring adapter updates" if from_old < from_new / 2 else "is another policy"
            )
            self._findings.report(
                "sampler",
                f"The sampler {fault}: after a trial change, its log-probabilities differ by "
                f"{from_new:.3f} from the changed adapter's and by {from_old:.3f} from the old "
                "adapter's. Run doctor. On a GPU, try --set sampler=model.",
            )

    def _sample(
        self, stage: GRPO | Distill, requests: list[Request], weights: Weights, max_tokens: int
    ) -> list[Completion]:
        limit = min(max_tokens, self._backend.spec.max_answer_tokens)
        temperature = stage.temperature if isinstance(stage, GRPO) else 1.0
        with self._backend.player(temperature, weights, limit) as player:
            return player.sample(requests)

    def _logprobs(self, samples: list[Sample], weights: Weights) -> list[float]:
        with self._backend.using(weights):
            return self._trainer.answer_logprobs(samples)

    def _note(self, step: int, scalars: Scalars) -> None:
        self._logged.append(scalars)
        if step >= self._fewest_steps and scalars["train/accepted"]:
            self._trainer.control.should_training_stop = True

    def _train(self, trainer: StepMixin) -> None:
        self._trainer = trainer
        try:
            trainer.take_steps()
            moved = adapter_distance(self._backend.snapshot(), self._before)
        finally:
            self._backend.restore(self._before)
        last = self._logged[-1]
        if not math.isfinite(last["grad_norm"]):
            message = (
                "A trial step's gradient was not finite. If a training step is skipped too, run "
                "doctor."
            )
            self._findings.warn("non_finite", message)
        elif last.get("reverse_kl") == 0:
            self._findings.report("no_update", NOTHING_TO_LEARN)
        elif not (moved and last["grad_norm"]):
            self._findings.report(
                "no_update",
                "A trial step did not train the adapter: the gradient norm was "
                f"{last['grad_norm']:g} and the update norm was {moved:g}. Check learning_rate, "
                "then run doctor.",
            )


def _nudged(weights: Weights, size: float) -> Weights:
    """Return the weights with noise added to a few matrices.

    Only a few are changed, since Unsloth keeps a copy of each weight that it cannot merge exactly.
    """
    rng = torch.Generator().manual_seed(0)
    names = [name for name in weights if re.search(r"o_proj.(lora_B|weight)", name)] or list(
        weights
    )
    chosen = names[:: -max(len(names) // _NUDGED_LAYERS, 1)][:_NUDGED_LAYERS]
    return weights | {
        name: weights[name] + size * torch.randn(weights[name].shape, generator=rng)
        for name in chosen
    }


def _gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(ours, theirs, strict=True))
