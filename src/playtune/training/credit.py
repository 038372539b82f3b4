"""From a rollout's rewards to the advantage of each round, by the stage's estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from playtune.config.settings import GRPO
from playtune.games.types import Episode
from playtune.model.chat import Chat
from playtune.model.rows import Ids
from playtune.training import estimators
from playtune.training.advantages import Array, flat_groups
from playtune.training.branches import Branch
from playtune.training.cast import Cast


@dataclass(frozen=True)
class Credit:
    advantages: Array
    """Matches x seats x rounds, not yet scaled."""
    baselines: list[float] | None = None
    value_targets: list[tuple[Ids, float]] = field(default_factory=list)


def assign_credit(
    stage: GRPO,
    played: Sequence[Sequence[Episode]],
    learners: Sequence[Sequence[int]],
    rewards: Array,
    branch_rewards: Mapping[Branch, Array],
    cast: Cast,
    chat: Chat,
) -> Credit:
    """`rewards` is matches x seats x rounds, with a group's matches next to each other."""
    returns = estimators.discounted(rewards, stage.discount)
    baselines, targets = None, []
    if cast.critic:
        prompts = _first_prompts(played, chat)
        cast.critic.start_at(fmean(returns[place] for place in prompts))
        known = cast.critic.values(list(prompts.values()))
        prompts = {place: prompt for place, prompt in prompts.items() if prompt in known}
        values = _values(prompts, known, rewards.shape)
        own = estimators.generalised(rewards, values, stage.discount, stage.gae_lambda)
        wanted = own + values
        targets = [(prompt, float(wanted[place])) for place, prompt in prompts.items()]
        expected = values
    else:
        if stage.estimator == "seat":
            own, baselines = _against_seat_baselines(returns, learners, cast.baselines)
        else:
            relative = (
                estimators.centred if stage.estimator == "group" else estimators.leave_one_out
            )
            own = np.concatenate([relative(group) for group in np.split(returns, stage.groups)])
        expected = returns - own
    if stage.estimator != "aligned":
        return Credit(own, baselines, targets)
    theirs, shaping = own[:, ::-1], (stage.discount, stage.alignment)
    if not stage.branches:
        return Credit(estimators.aligned(own, theirs, *shaping), baselines, targets)
    others = np.zeros_like(own)
    for branch, values in branch_rewards.items():
        result = estimators.discounted(np.append(values, 0)[branch.round :], stage.discount)[0]
        others[branch] = result - expected[branch]
    return Credit(estimators.aligned_by_branches(own, theirs, others, *shaping), baselines, targets)


def _against_seat_baselines(
    returns: Array, learners: Sequence[Sequence[int]], baselines: list[float]
) -> tuple[Array, list[float]]:
    """Every turn gets its match's whole result, as a zero-sum game is won or lost as a whole."""
    results, seats = returns[..., 0], range(returns.shape[1])
    # Where all results are equal, scaling would blow what is left of the baseline up into noise.
    leads = (results - baselines[: len(seats)]) * ~flat_groups(results.T)
    advantages = np.broadcast_to(leads[..., None], returns.shape)
    return advantages, [
        estimators.moved_baseline(baselines[seat], results[[seat in own for own in learners], seat])
        for seat in seats
    ]


def _first_prompts(
    played: Sequence[Sequence[Episode]], chat: Chat
) -> dict[tuple[int, int, int], Ids]:
    """By match, seat and round. A script's observations are valued too."""
    return {
        (match, each.seat, turn.round): turn.prompt_ids or chat.prompt_ids(turn.messages)
        for match, episodes in enumerate(played)
        for each in episodes
        for turn in reversed(each.turns)
    }


def _values(
    prompts: Mapping[tuple[int, int, int], Ids], known: Mapping[Ids, float], shape: tuple[int, ...]
) -> Array:
    """A round in which a seat sees nothing has the value of its next one, or 0 after the last."""
    values = np.zeros(shape)
    for (match, seat, number), prompt in sorted(prompts.items(), reverse=True):
        values[match, seat, : number + 1] = known[prompt]
    return values
