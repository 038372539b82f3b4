"""A real rollout of two seats and ragged turns, and its gradients against plain ones."""

from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from helpers import gradient_of, plain_logprobs, relative_error, shake_adapter
from playtune import GRPO
from playtune.diagnostics.doctor.reference import reference_states
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play_seated
from playtune.games.rewards import Reward
from playtune.games.user_code import UserCode
from playtune.training.auxiliary import AuxiliaryAdapters
from playtune.training.grpo import GameGRPOTrainer, collect

ALWAYS_A = ScriptedPlayer(lambda _: "A")
GAME = load_guarded_game("trust_and_split", {"rounds": 2}, timeout=0)


def by_round(episode):
    return [sum(sum(t.answer_ids) for t in episode.turns if t.round == each) % 7 for each in (0, 1)]


def one_step(backend, folder, **settings):
    """Auxiliary adapters that each differ from the live one; the rollout; the gradient."""
    stage = GRPO(
        name="test",
        rewards=["none"],
        groups=2,
        group_size=3,
        discount=0.5,
        advantage_scale="none",
        mask_truncated=False,
        importance_cap=0,
        **settings,
    )
    shake_adapter(backend.model, seed=1)
    auxiliary = AuxiliaryAdapters(backend, stage)
    if auxiliary.critic:
        auxiliary.critic.head["weight"].data.normal_(
            0, 0.1, generator=torch.Generator().manual_seed(0)
        )
    shake_adapter(backend.model, seed=2)
    reward = Reward("mine", 1.0, UserCode("reward", folder), by_round)
    rollout = collect(backend, GAME, [reward], stage, auxiliary, 0)
    trainer = GameGRPOTrainer(backend, stage, lambda _: rollout, folder, auxiliary=auxiliary)
    return auxiliary, rollout, gradient_of(backend.model, trainer.chunk_losses(0))


def plain_gradient(backend, groups):
    terms = []
    for group in groups:
        returns = np.array(
            [(first + 0.5 * second, second) for first, second in map(by_round, group)]
        )
        for episode, advantages in zip(group, returns - returns.mean(axis=0), strict=True):
            for turn in episode.turns:
                logprobs = plain_logprobs(backend.model, turn.prompt_ids, turn.answer_ids)
                terms.append(-advantages[turn.round] * logprobs)
    return gradient_of(backend.model, [torch.cat(terms).mean()])


@torch.no_grad()
def sampling_gap(backend, turns):
    own = partial(plain_logprobs, backend.model)
    return max(
        float((own(t.prompt_ids, t.answer_ids) - torch.tensor(t.sampler_logprobs)).abs().max())
        for t in turns
    )


def noting(played, *arguments):
    played += play_seated(*arguments)
    return played


def errors(make_backend, folder):
    backend, found = make_backend(max_answer_tokens=3, prefix_sharing=False), {}

    def flat(adapter):
        return torch.cat([each.grad.flatten() for each in adapter.values()])

    auxiliary, rollout, first = one_step(backend, folder, opponents=["second"])
    second = auxiliary.trained["second"]
    for seat, (adapter, gradient) in enumerate([(None, first), (second, flat(second))]):
        groups = [group for group in rollout.groups if group[0].seat == seat]
        with backend.using(adapter):
            found[f"gradient {seat}"] = relative_error(gradient, plain_gradient(backend, groups))
            turns = [turn for group in groups for each in group for turn in each.turns]
            found[f"sampling {seat}"] = sampling_gap(backend, turns)

    auxiliary, rollout, gradient = one_step(backend, folder, opponents=["pool"])
    with patch("playtune.training.matches.play_seated", partial(noting, played := [])):
        collect(
            backend,
            GAME,
            [Reward("mine", 1.0, UserCode("reward", folder), by_round)],
            auxiliary._stage,
            auxiliary,
            0,
        )
    learners = [each.seat for each in rollout.episodes]
    for name, adapter, side in (("learner", None, 0), ("pool", auxiliary.snapshot_for(0), 1)):
        turns = [t for m, seat in zip(played, learners, strict=True) for t in m[seat ^ side].turns]
        with backend.using(adapter):
            found[f"sampling {name}"] = sampling_gap(backend, turns)
    assert sorted(group[0].seat for group in rollout.groups) == [0, 1]
    found["against the pool"] = relative_error(gradient, plain_gradient(backend, rollout.groups))

    auxiliary, rollout, _ = one_step(backend, folder, opponents=["cooperator"], critic=True)
    critic, ours = auxiliary.critic, [flat(auxiliary.critic.adapter), flat(auxiliary.critic.head)]
    for each in critic.head.values():
        each.grad = None
    with backend.using(critic.adapter):
        losses = []
        for prompt, target in rollout.value_targets:
            state = reference_states(backend.model, prompt)[-1]
            miss = abs(
                30 * (state / state.norm() @ critic.head["weight"] + critic.head["bias"]) - target
            )
            losses.append(miss**2 / 2 if miss < 1 else miss - 0.5)
        plain = [gradient_of(backend.model, [torch.stack(losses).mean()]), flat(critic.head)]
    found["critic"], found["value head"] = map(relative_error, ours, plain)
    return found
