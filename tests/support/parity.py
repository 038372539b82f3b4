"""A whole training step, against the textbook loss taken token by token and row by row."""

import itertools

import numpy as np
import pytest
import torch

from helpers import episode, gradient_of, plain_logprobs, relative_error, rounding, shake_adapter
from playtune import GRPO, SFT
from playtune.training.grpo import GameGRPOTrainer
from playtune.training.rollout import Rollout
from playtune.training.sft import WarmStartTrainer

CASES = {
    "plain": {},
    "cool": {"temperature": 0.7},
    "kl": {"kl_weight": 0.5},
    "kl_to_base": {"kl_weight": 0.5, "kl_reference": "base"},
    "clipped": {"updates_per_rollout": 2},
    "importance": {"importance_cap": 2, "kl_weight": 0.5},
    "importance_clipped": {"importance_cap": 2, "updates_per_rollout": 2},
}
# The middle group is flat, and the second answer was cut off. Callers give twelve rows whose first
# and last are the same. Three more copies follow, so that identical rows have advantages of both
# signs, and of zero.
REWARDS = np.array([[1.0, 0, 3, 2, 1], [0.7, 0.7, 0.7, 0.7, 0.7], [-1.0, 4, 0.5, 0, 3]])
TRUNCATED = 1


def sampler_gaps(row):
    """The sampler's log-probabilities less the trainer's. Only -0.8 makes a weight of over 2."""
    return torch.tensor([((len(row.ids) + at) % 5 - 2) * 0.4 for at in range(len(row.answer))])


def grpo_error(backend, folder, case, rows, seed):
    """The gradient's relative error. The loss and the logged terms must be right too."""
    stage = GRPO(
        name="test", rewards=["none"], advantage_scale="none", mask_truncated=True, **CASES[case]
    )
    model, rows, clips = backend.model, [*rows, rows[0], rows[2], rows[5]], "clipped" in case

    def now():
        return [plain_logprobs(model, row.prompt, row.answer, stage.temperature) for row in rows]

    def collect(_):
        episodes = [
            episode(
                prompt_ids=row.prompt,
                answer_ids=row.answer,
                truncated=index == TRUNCATED,
                sampler_logprobs=tuple((old[index] + sampler_gaps(row)).tolist()),
            )
            for index, row in enumerate(rows)
        ]
        return Rollout(stage, episodes, {}, REWARDS)

    backend.restore(backend.base_weights)
    base = [each.detach() for each in now()]
    shake_adapter(model, seed)
    reference = base if stage.kl_reference == "base" else [each.detach() for each in now()]
    trainer = GameGRPOTrainer(backend, stage, collect, folder)
    shake_adapter(model, seed + 1)
    old = [each.detach() for each in now()]
    ours, loss = step_of(trainer, 0)
    if clips:
        before = backend.snapshot()
        for attempt in itertools.count(seed + 2):  # until no token is within rounding of a clip
            backend.restore(before)
            shake_adapter(model, attempt)
            with torch.no_grad():
                shifts = torch.cat(now()) - torch.cat(old)
            if (shifts[:, None] - torch.tensor([0.8, 1.28]).log()).abs().min() >= rounding(
                model
            ) / 2:
                break
        ours, loss = step_of(trainer, 1)

    advantages = (REWARDS - REWARDS.mean(axis=1, keepdims=True)).flatten()
    surrogates, kls, clipped = [], [], 0
    for index, logprobs in enumerate(now()):
        for position, new in enumerate(logprobs if index != TRUNCATED else []):
            advantage, ratio = advantages[index], torch.exp(new - old[index][position])
            if advantage > 1e-9 and ratio > 1.28:
                ratio, clipped = torch.tensor(1.28), clipped + 1
            elif advantage < -1e-9 and ratio < 0.8:
                ratio, clipped = torch.tensor(0.8), clipped + 1
            gap = reference[index][position] - new
            weight = min(torch.exp(-sampler_gaps(rows[index])[position]), 2)
            surrogates.append(-advantage * ratio * (weight if stage.importance_cap else 1))
            kls.append(torch.clamp(torch.exp(gap) - gap - 1, max=10))
    assert bool(clipped) == clips
    pg, kl = torch.stack(surrogates).mean(), torch.stack(kls).mean()
    expected = pg + stage.kl_weight * kl
    logged = {
        "train/loss": expected.item(),
        "train/pg": pg.item(),
        "train/actor/pg_clipfrac": clipped / len(surrogates),
    }
    if stage.kl_weight:  # then no row is left out
        gaps = torch.cat([sampler_gaps(row) for i, row in enumerate(rows) if i != TRUNCATED])
        logged |= {"train/kl": kl.item(), "train/mismatch/kl": gaps.mean().item()}
        if stage.importance_cap:
            logged["train/mismatch/truncated"] = (gaps < -0.7).float().mean().item()
    found = {name: {**trainer.scalars, "train/loss": loss}[name] for name in logged}
    assert found == pytest.approx(logged, rel=1e-3, abs=1e-4 + rounding(model) / 2), (found, logged)
    return relative_error(ours, gradient_of(model, [expected]))


def sft_error(backend, folder, rows, seed):
    model = backend.model
    shake_adapter(model, seed)
    trainer = WarmStartTrainer(backend, SFT(steps=1), [rows], folder)
    ours, loss = step_of(trainer, 0)
    expected = -torch.cat([plain_logprobs(model, row.prompt, row.answer) for row in rows]).mean()
    assert loss == pytest.approx(expected.item(), rel=1e-4, abs=rounding(model) / 2)
    return relative_error(ours, gradient_of(model, [expected]))


def step_of(trainer, step):
    """Its gradient and its loss."""
    values, scale = [], 1
    if scaler := trainer.accelerator.scaler:
        scaler._init_scale = scale = 64  # it would take some steps to get down to this

    def noted(loss):
        values.append(loss.item())
        return loss

    losses = map(noted, trainer.chunk_losses(step))
    return gradient_of(trainer.model, losses, trainer.accelerator.backward) / scale, sum(values)
