"""From rewards to advantages, as pure functions. Where an array has rounds, they are its last axis.

Advantage Alignment is from Duque et al. (ICLR 2025); its critic-free form is from
Piche et al. (2025).
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, assert_never

import numpy as np
from numpy.typing import NDArray

from playtune.config.settings import GRPO, AdvantageScale
from playtune.games.types import Episode, Turn
from playtune.training.branches import Branch

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
BASELINE_DECAY = 0.95  # as in SPIRAL
_TRL_EPSILON = 1e-4


class Advantages(NamedTuple):
    """The arrays are matches x seats x rounds."""

    by_round: Array
    """Not yet scaled."""
    baselines: list[float] | None
    """Each seat's moving average, after these matches."""
    value_targets: Array
    """Read only where there is a critic."""


def compute_advantages(
    stage: GRPO,
    rewards: Array,
    learners: Sequence[Sequence[int]],
    baselines: Sequence[float],
    values: Array | None,
    branch_rewards: Mapping[Branch, Array],
) -> Advantages:
    """`rewards` and a critic's `values` are matches x seats x rounds, a group after a group."""
    returns, moved = discounted(rewards, stage.discount), None
    own = returns if values is None else gae(rewards, values, stage.discount, stage.gae_lambda)
    known = np.zeros_like(returns) if values is None else values
    if stage.estimator == "aligned":
        # With a critic too, which may not see the round or the opponent. Alignment multiplies two
        # advantages, so an error that a group shares would become a wish to help the opponent.
        own = _against_other_matches(stage, own)
        expected = returns - _against_other_matches(stage, returns - known)
        return Advantages(_shaped(stage, own, expected, branch_rewards), None, own + known)
    if values is not None:
        return Advantages(own, None, own + values)
    if stage.estimator in ("group", "position"):
        own = np.concatenate([centred(group) for group in np.split(returns, stage.groups)])
    elif stage.estimator == "seat":
        own, moved = _against_seat_baselines(returns, learners, baselines)
    else:
        assert_never(stage.estimator)
    return Advantages(own, moved, returns)


def against_positions(
    by_round: Array, returns: Array, episodes: Sequence[Episode], judged: Mask
) -> Array:
    """Hold each turn's return against those of the other matches that met the same prompt.

    The arrays come as episodes x rounds, and the result is episodes x turns. A turn whose prompt
    no other match met keeps its advantage from `by_round`. This is GiGPO's step-level advantage.
    """
    found = np.zeros((len(episodes), max(len(episode.turns) for episode in episodes) or 1))
    visits = defaultdict(list)
    for index, episode in enumerate(episodes):
        for number, turn in enumerate(episode.turns):
            now = min(turn.round, returns.shape[1] - 1)
            found[index, number] = by_round[index, now]
            if judged[index]:
                place = episode.game, episode.opponent, episode.seat, turn.prompt_ids
                visits[place].append((index, number, now))
    for own in visits.values():
        indices, numbers, rounds = np.transpose(own)
        leads = group_advantages(returns[indices, rounds][None], "none")[0]
        _, match, counts = np.unique(indices, return_inverse=True, return_counts=True)
        if len(counts) > 1:  # the leads sum to zero, so the others' is the negative of a match's
            others = -np.bincount(match, leads)[match] / (len(own) - counts[match])
            found[indices, numbers] = leads - others
    return found


def finish_episodes(stage: GRPO, raw: Array, episodes: Sequence[Episode], judged: Mask) -> Array:
    """Scale the estimator's advantages, and add the penalty for an invalid episode.

    `judged` is groups x answers, and the result is groups x answers x rounds.
    """
    raw = raw.reshape(*judged.shape, -1)
    games = np.array([episode.game or "" for episode in episodes[:: judged.shape[1]]])
    by_group = np.zeros(raw.shape)
    # In a mixture, a game with large rewards must not drown the others.
    for of_game in (games == game for game in np.unique(games)):
        by_group[of_game] = scaled(raw[of_game], stage.advantage_scale, judged[of_game])
    # After the estimator: alignment would take a penalty among the rewards for useful spite.
    validity = np.reshape([float(episode.valid) for episode in episodes], judged.shape)
    return by_group + stage.invalid_penalty * group_advantages(validity, "none")[..., None]


def finish_turns(
    stage: GRPO,
    rollout: int,
    by_group: Array,
    episodes: Sequence[Episode],
    turns: Sequence[tuple[int, Turn]],
    columns: Sequence[int],
) -> Array:
    """Give each turn its advantage and its entropy bonus, and rank cut-off turns last.

    Each turn comes with the index of its episode, and has one of the `columns` of `by_group`.
    """
    _, group_size, rounds = by_group.shape
    by_episode = by_group.reshape(-1, rounds)
    advantages = by_episode[
        [index for index, _ in turns], np.minimum(columns, rounds - 1).astype(int)
    ]
    # Junk is the most surprising answer of all, so only ended turns of valid episodes share in the
    # bonus. The entropy among legal moves is known exactly, and needs none.
    if weight := stage.entropy_weight_at(rollout):
        valid = [
            place
            for place, (i, turn) in enumerate(turns)
            if episodes[i].valid and not (turn.truncated or turn.legal)
        ]
        advantages[valid] += weight * entropy_bonuses([turns[place][1] for place in valid])
    # This comes last, so that no reward, estimator or bonus can outweigh it.
    if stage.ranks_cut_off_last:
        groups = np.array([index // group_size for index, _ in turns])
        is_cut = np.array([turn.truncated for _, turn in turns], dtype=bool)
        margin = float(by_episode.std()) or 1.0
        for in_group in (groups == group for group in np.unique(groups[is_cut])):
            advantages[in_group] = with_cut_off_last(advantages[in_group], is_cut[in_group], margin)
    return advantages


def _shaped(
    stage: GRPO, own: Array, expected: Array, branch_rewards: Mapping[Branch, Array]
) -> Array:
    """With alignment's term. A branch's result is held against the `expected` return."""
    theirs = own[:, ::-1]
    if not stage.branches:
        return aligned(own, theirs, stage.discount, stage.alignment)
    others = np.zeros_like(own)
    for branch, paid in branch_rewards.items():
        result = discounted(np.append(paid, 0)[branch.round :], stage.discount)[0]
        others[branch] = result - expected[branch]
    return aligned_by_branches(own, theirs, others, stage.discount, stage.alignment)


def explained_variance(
    stage: GRPO, returns: Array, values: Array, places: Sequence[tuple[int, int, int]]
) -> float | None:
    """The share of the returns' variance that the values remove, of what is left to the critic."""
    errors = returns - values
    if stage.estimator == "aligned":
        returns, errors = (_against_other_matches(stage, each) for each in (returns, errors))
    valued = tuple(np.transpose(places))
    if not places or flat_groups(returns[valued][None])[0]:
        return None
    return float(1 - errors[valued].var() / returns[valued].var())


def _against_other_matches(stage: GRPO, values: Array) -> Array:
    return np.concatenate([leave_one_out(group) for group in np.split(values, stage.groups)])


def _against_seat_baselines(
    returns: Array, learners: Sequence[Sequence[int]], baselines: Sequence[float]
) -> tuple[Array, list[float]]:
    """Every turn gets its match's whole result, as a zero-sum game is won or lost as a whole."""
    results, seats = returns[..., 0], range(returns.shape[1])
    baselines = [*baselines, *[0.0] * len(seats)][: len(seats)]
    # Where all results are equal, scaling would blow what is left of the baseline up into noise.
    leads = (results - baselines) * ~flat_groups(results.T)
    advantages = np.broadcast_to(leads[..., None], returns.shape)
    return advantages, [
        moved_baseline(baselines[seat], results[[seat in own for own in learners], seat])
        for seat in seats
    ]


def flat_groups(rewards: Array) -> Mask:
    """Which rows of a groups x answers table differ by no more than rounding, or are all NaN."""
    tolerance = 1e-9 * np.abs(rewards).max(axis=1)
    return np.asarray(~(np.ptp(rewards, axis=1) > tolerance))


def group_advantages(rewards: Array, scale: AdvantageScale) -> Array:
    """Rewards less their group's mean, over the standard deviation of the batch or the group.

    A flat group gets exactly zero: scaling would blow its rounding error up into a gradient.
    """
    centred: Array = rewards - rewards.mean(axis=1, keepdims=True)
    centred[flat_groups(rewards)] = 0
    return scaled(centred, scale)


def scaled(advantages: Array, scale: AdvantageScale, judged: Mask | None = None) -> Array:
    """Groups x answers, or groups x answers x rounds, over their root mean square.

    Ranks keep a small gain from being drowned by a blunder elsewhere in its group. An answer that
    no reward has `judged` gets zero.
    """
    judged = np.ones(advantages.shape[:2], dtype=bool) if judged is None else judged
    kept = np.broadcast_to(
        judged.reshape(judged.shape + (1,) * (advantages.ndim - 2)), advantages.shape
    )
    advantages = _centred_ranks(advantages, kept) if scale == "rank" else advantages * kept
    if scale == "none":
        return advantages
    table = advantages.reshape(len(advantages), -1)
    if scale == "trl":
        freedom = np.maximum(kept.reshape(table.shape).sum(axis=1, keepdims=True) - 1, 1)
        deviation = np.sqrt((table**2).sum(axis=1, keepdims=True) / freedom)
        return np.asarray(table / (deviation + _TRL_EPSILON)).reshape(advantages.shape)
    spread = np.sqrt(np.mean(table**2, axis=1 if scale == "group" else None, keepdims=True))
    return np.asarray(table / np.where(spread > 0, spread, 1)).reshape(advantages.shape)


def _centred_ranks(advantages: Array, kept: Mask) -> Array:
    """How many of its group an answer beats, less how many beat it. Rounding is a tie."""
    gaps = advantages[:, :, None] - advantages[:, None]
    is_clear = (np.abs(gaps) > 1e-9 * np.abs(advantages).max()) & kept[:, :, None] & kept[:, None]
    return np.asarray((np.sign(gaps) * is_clear).sum(axis=2))


def with_cut_off_last(advantages: Array, is_cut: Mask, margin: float) -> Array:
    """Lowers a group's cut-off answers below all its finished ones, keeping the group's mean."""
    if is_cut.all() or not is_cut.any():
        return advantages
    drop = max(advantages[is_cut].max() - advantages[~is_cut].min() + margin, 0)
    return np.asarray(advantages - drop * (is_cut - is_cut.mean()))


def discounted(values: Array, discount: float) -> Array:
    """At each round, the discounted sum of it and the later ones."""
    sums = values.astype(float)
    for now in reversed(range(values.shape[-1] - 1)):
        sums[..., now] += discount * sums[..., now + 1]
    return sums


def centred(returns: Array) -> Array:
    """Less the mean over the first axis, which is a group's matches. Exactly zero where flat."""
    by_place = returns.reshape(len(returns), -1).T
    return group_advantages(by_place, "none").T.reshape(returns.shape)


def leave_one_out(returns: Array) -> Array:
    """Less the mean of the group's other matches."""
    return centred(returns) * len(returns) / (len(returns) - 1)


def gae(rewards: Array, values: Array, discount: float, decay: float) -> Array:
    """GAE. Nothing follows the last round, and `values` must be zero past a match's end."""
    following = np.concatenate([values[..., 1:], np.zeros_like(values[..., :1])], axis=-1)
    return discounted(rewards + discount * following - values, discount * decay)


def aligned(own: Array, theirs: Array, discount: float, weight: float) -> Array:
    """Adds the opponent's advantage, in proportion to how well the past has gone for us."""
    past = _up_to_now(own, discount) - own  # a round's own advantage would undo reciprocity
    return own + weight * discount * past * theirs


def aligned_by_branches(
    own: Array, theirs: Array, branches: Array, discount: float, weight: float
) -> Array:
    """The past is that of alternative moves, each of which was tried in a copy of the match."""
    return own + weight * _up_to_now(branches, discount) * theirs


def moved_baseline(baseline: float, results: Array) -> float:
    """As after a moving average's update for each result, but blind to their order."""
    kept = BASELINE_DECAY ** len(results)
    return kept * baseline + (1 - kept) * float(results.mean()) if len(results) else baseline


def _up_to_now(values: Array, discount: float) -> Array:
    return discounted(values[..., ::-1], discount)[..., ::-1]


def entropy_bonuses(turns: list[Turn]) -> Array:
    """As advantages, these give the gradient of the entropy. Answers to one prompt are compared
    with each other, and one that is alone with all the rest.
    """
    surprises = np.array([-sum(turn.sampler_logprobs) for turn in turns], dtype=float)
    alike = defaultdict(list)
    for index, turn in enumerate(turns):
        alike[turn.prompt_ids].append(index)
    bonuses: Array = surprises - (surprises.mean() if turns else 0)
    for indices in alike.values():
        if len(indices) > 1:
            bonuses[indices] = group_advantages(surprises[None, indices], "none")[0]
    return bonuses
