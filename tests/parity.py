"""A whole training step's gradient, against the textbook loss taken token by token."""

import numpy as np
import torch

from helpers import (
    episode,
    gradient_of,
    plain_logprobs,
    random_rows,
    relative_error,
    shake_adapter,
)
from playtune import GRPO, SFT
from playtune.training.grpo import GameTrainer
from playtune.training.rollout import Rollout
from playtune.training.sft import WarmStartTrainer

CASES = {
    "plain": {},
    "cool": {"temperature": 0.7},
    "kl": {"kl_weight": 0.5},
    "kl_to_base": {"kl_weight": 0.5, "kl_reference": "base"},
    "clipped": {"updates_per_rollout": 2},
}
# The middle group is flat, and the second answer was cut off.
REWARDS = np.array([[1.0, 0.0, 3.0, 2.0], [0.7, 0.7, 0.7, 0.7], [-1.0, 0.5, 0.0, 4.0]])
TRUNCATED = 1


def grpo_error(backend, folder, case, seed):
    stage = GRPO(name="test", rewards=["none"], advantage_scale="none", **CASES[case])
    model, rows = backend.model, random_rows(seed, count=11)
    episodes = [
        episode(prompt_ids=row.prompt, answer_ids=row.answer, truncated=index == TRUNCATED)
        for index, row in enumerate(rows)
    ]

    def now():
        return [plain_logprobs(model, row.prompt, row.answer, stage.temperature) for row in rows]

    backend.restore(backend.base_weights)
    base = [each.detach() for each in now()]
    shake_adapter(model, seed)
    reference = base if stage.kl_reference == "base" else [each.detach() for each in now()]
    rollout = Rollout(stage, episodes, {}, REWARDS)
    trainer = GameTrainer(backend, stage, lambda _: rollout, folder, lambda *_: None)
    shake_adapter(model, seed + 1)
    old = [each.detach() for each in now()]
    ours = gradient_of(model, trainer.chunk_losses(0))
    if case == "clipped":
        shake_adapter(model, seed + 2)
        ours = gradient_of(model, trainer.chunk_losses(1))

    advantages = (REWARDS - REWARDS.mean(axis=1, keepdims=True)).flatten()
    terms, clipped = [], 0
    for index, logprobs in enumerate(now()):
        for position, new in enumerate(logprobs if index != TRUNCATED else []):
            advantage, ratio = advantages[index], torch.exp(new - old[index][position])
            if (advantage > 0 and ratio > 1.28) or (advantage < 0 and ratio < 0.8):
                ratio, clipped = ratio.detach(), clipped + 1
            gap = reference[index][position] - new
            kl = torch.clamp(torch.exp(gap) - gap - 1, max=10)
            terms.append(-advantage * ratio + stage.kl_weight * kl)
    assert bool(clipped) == (case == "clipped")
    return relative_error(ours, gradient_of(model, [torch.stack(terms).mean()]))


def sft_error(backend, folder, seed):
    model, rows = backend.model, random_rows(seed)
    shake_adapter(model, seed)
    trainer = WarmStartTrainer(backend, SFT(steps=1), [rows], folder, lambda *_: None)
    ours = gradient_of(model, trainer.chunk_losses(0))
    logprobs = torch.cat([plain_logprobs(model, row.prompt, row.answer) for row in rows])
    return relative_error(ours, gradient_of(model, [-logprobs.mean()]))
