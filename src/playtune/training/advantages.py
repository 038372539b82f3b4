"""Pure functions that turn rewards into advantages. Rounds are always an array's last axis.

Advantage Alignment is from Duque et al. (ICLR 2025). Its critic-free form is from Piche et al.
(2025).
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
BASELINE_DECAY = 0.95  # SPIRAL uses the same decay.
_TRL_EPSILON = 1e-4


class Advantages(NamedTuple):
    """An estimator's result. The arrays are matches x seats x rounds."""

    by_round: Array
    """The advantages, before scaling."""
    baselines: list[float] | None
    """Each seat's moving-average baseline after these matches, if the estimator keeps one."""
    value_targets: Array
    """The critic's regression targets. Without a critic they are not used."""


def compute_advantages(
    stage: GRPO,
    rewards: Array,
    learners: Sequence[Sequence[int]],
    baselines: Sequence[float],
    values: Array | None,
    branch_rewards: Mapping[Branch, Array],
) -> Advantages:
    """Compute unscaled advantages with the stage's estimator.

    `rewards` and the critic's `values` are matches x seats x rounds. The matches of a group are
    consecutive. `learners` lists the seats that learn in each match. `baselines` has each seat's
    running baseline for the estimator `seat`, and `branch_rewards` serves the setting `branches`.
    """
    returns, new_baselines = discounted(rewards, stage.discount), None
    advantages = (
        returns if values is None else gae(rewards, values, stage.discount, stage.gae_lambda)
    )
    predicted = np.zeros_like(returns) if values is None else values
    if stage.estimator == "aligned":
        # Subtract the leave-one-out baseline even with a critic, which may not see the round or the
        # opponent. Alignment multiplies two advantages, so an error that a whole group shares would
        # become an incentive to help the opponent.
        advantages = _against_other_matches(stage, advantages)
        expected = returns - _against_other_matches(stage, returns - predicted)
        return Advantages(
            _with_alignment(stage, advantages, expected, branch_rewards),
            None,
            advantages + predicted,
        )
    if values is not None:
        return Advantages(advantages, None, advantages + values)
    if stage.estimator in ("group", "position"):
        advantages = np.concatenate([centred(group) for group in np.split(returns, stage.groups)])
    elif stage.estimator == "seat":
        advantages, new_baselines = _against_seat_baselines(returns, learners, baselines)
    else:
        assert_never(stage.estimator)
    return Advantages(advantages, new_baselines, returns)


def against_positions(
    by_round: Array, returns: Array, episodes: Sequence[Episode], judged: Mask
) -> Array:
    """Compare each turn's return with those of the other matches that reached the same prompt.

    This is GiGPO's step-level advantage. The input arrays are episodes x rounds, and the result is
    episodes x turns. A turn whose prompt no other match reached keeps its advantage from
    `by_round`.
    """
    advantages = np.zeros((len(episodes), max(len(episode.turns) for episode in episodes) or 1))
    visits = defaultdict(list)
    for index, episode in enumerate(episodes):
        for number, turn in enumerate(episode.turns):
            round_index = min(turn.round, returns.shape[1] - 1)
            advantages[index, number] = by_round[index, round_index]
            if judged[index]:
                position = episode.game, episode.opponent, episode.seat, turn.prompt_ids
                visits[position].append((index, number, round_index))
    for same_prompt in visits.values():
        indices, numbers, rounds = np.transpose(same_prompt)
        deviations = group_advantages(returns[indices, rounds][None], "none")[0]
        _, match, counts = np.unique(indices, return_inverse=True, return_counts=True)
        # The deviations sum to zero, so the other matches' sum is minus this match's sum.
        if len(counts) > 1:
            others = -np.bincount(match, deviations)[match] / (len(same_prompt) - counts[match])
            advantages[indices, numbers] = deviations - others
    return advantages


def finish_episodes(stage: GRPO, raw: Array, episodes: Sequence[Episode], judged: Mask) -> Array:
    """Scale the estimator's advantages, and add the penalty for an invalid episode.

    `judged` is groups x answers, and the result is groups x answers x rounds.
    """
    raw = raw.reshape(*judged.shape, -1)
    games = np.array([episode.game or "" for episode in episodes[:: judged.shape[1]]])
    by_group = np.zeros(raw.shape)
    # Scale each game of a mixture separately, so that large rewards in one do not dominate.
    for of_game in (games == game for game in np.unique(games)):
        by_group[of_game] = scaled(raw[of_game], stage.advantage_scale, judged[of_game])
    # The penalty is added after the estimator. If it were one of the rewards, alignment would
    # mistake it for a useful way to punish the opponent.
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

    `turns` pairs each turn with the index of its episode. `columns` gives each turn's index on the
    last axis of `by_group`.
    """
    _, group_size, rounds = by_group.shape
    by_episode = by_group.reshape(-1, rounds)
    advantages = by_episode[
        [index for index, _ in turns], np.minimum(columns, rounds - 1).astype(int)
    ]
    # Nonsense is the most surprising answer of all, so only finished turns of valid episodes get
    # the bonus. A choice among legal moves needs no bonus here, since its entropy is known exactly.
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


def _with_alignment(
    stage: GRPO, ours: Array, expected: Array, branch_rewards: Mapping[Branch, Array]
) -> Array:
    """Add Advantage Alignment's term to `ours`.

    A branch's advantage is its return minus the `expected` return.
    """
    theirs = ours[:, ::-1]
    if not stage.branches:
        return aligned(ours, theirs, stage.discount, stage.alignment)
    branch_advantages = np.zeros_like(ours)
    for branch, rewards in branch_rewards.items():
        result = discounted(np.append(rewards, 0)[branch.round :], stage.discount)[0]
        branch_advantages[branch] = result - expected[branch]
    return aligned_by_branches(ours, theirs, branch_advantages, stage.discount, stage.alignment)


def explained_variance(
    stage: GRPO, returns: Array, values: Array, places: Sequence[tuple[int, int, int]]
) -> float | None:
    """Return the fraction of the returns' variance that the critic's values explain.

    With the aligned estimator, only the variance that remains after the leave-one-out baseline
    counts. The result is None if there are no `places`, or if their returns are all equal.
    """
    errors = returns - values
    if stage.estimator == "aligned":
        returns, errors = (_against_other_matches(stage, table) for table in (returns, errors))
    valued = tuple(np.transpose(places))
    if not places or flat_groups(returns[valued][None])[0]:
        return None
    return float(1 - errors[valued].var() / returns[valued].var())


def _against_other_matches(stage: GRPO, values: Array) -> Array:
    return np.concatenate([leave_one_out(group) for group in np.split(values, stage.groups)])


def _against_seat_baselines(
    returns: Array, learners: Sequence[Sequence[int]], baselines: Sequence[float]
) -> tuple[Array, list[float]]:
    """Subtract each seat's moving-average baseline, and return the updated baselines too.

    Every turn gets its match's whole result, because a zero-sum game is won or lost as a whole.
    """
    results, seats = returns[..., 0], range(returns.shape[1])
    baselines = [*baselines, *[0.0] * len(seats)][: len(seats)]
    # If all of a seat's results are equal, its advantage is zero. Otherwise, scaling would amplify
    # the baseline's small remaining error into noise.
    differences = (results - baselines) * ~flat_groups(results.T)
    advantages = np.broadcast_to(differences[..., None], returns.shape)
    return advantages, [
        moved_baseline(baselines[seat], results[[seat in learning for learning in learners], seat])
        for seat in seats
    ]


def flat_groups(rewards: Array) -> Mask:
    """Mark the rows of a groups x answers table that are equal up to rounding, or are all NaN."""
    tolerance = 1e-9 * np.abs(rewards).max(axis=1)
    return np.asarray(~(np.ptp(rewards, axis=1) > tolerance))


def group_advantages(rewards: Array, scale: AdvantageScale) -> Array:
    """Subtract each group's mean from its rewards, and scale the result as `scale` says.

    A flat group (one with equal rewards) gets exactly zero, because scaling would amplify its
    rounding error into a gradient.
    """
    centred: Array = rewards - rewards.mean(axis=1, keepdims=True)
    centred[flat_groups(rewards)] = 0
    return scaled(centred, scale)


def scaled(advantages: Array, scale: AdvantageScale, judged: Mask | None = None) -> Array:
    """Scale advantages as `scale` says, usually by dividing them by their root mean square.

    The array is groups x answers, or groups x answers x rounds. The `rank` scale first replaces
    advantages with ranks, so that one blunder does not hide a small gain elsewhere in its group. An
    answer that no reward has `judged` gets zero.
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
    """Return how many answers of its group each answer beats, minus how many beat it.

    A difference within rounding error counts as a tie.
    """
    gaps = advantages[:, :, None] - advantages[:, None]
    is_clear = (np.abs(gaps) > 1e-9 * np.abs(advantages).max()) & kept[:, :, None] & kept[:, None]
    return np.asarray((np.sign(gaps) * is_clear).sum(axis=2))


def with_cut_off_last(advantages: Array, is_cut: Mask, margin: float) -> Array:
    """Lower a group's cut-off answers below all its finished ones, and keep the group's mean."""
    if is_cut.all() or not is_cut.any():
        return advantages
    drop = max(advantages[is_cut].max() - advantages[~is_cut].min() + margin, 0)
    return np.asarray(advantages - drop * (is_cut - is_cut.mean()))


def discounted(values: Array, discount: float) -> Array:
    """Return, for each round, the discounted sum of its value and all later values."""
    sums = values.astype(float)
    for now in reversed(range(values.shape[-1] - 1)):
        sums[..., now] += discount * sums[..., now + 1]
    return sums


def centred(returns: Array) -> Array:
    """Subtract the mean over a group's matches (the first axis).

    Equal returns give exactly zero.
    """
    by_place = returns.reshape(len(returns), -1).T
    return group_advantages(by_place, "none").T.reshape(returns.shape)


def leave_one_out(returns: Array) -> Array:
    """Subtract from each match's returns the mean of the group's other matches."""
    return centred(returns) * len(returns) / (len(returns) - 1)


def gae(rewards: Array, values: Array, discount: float, decay: float) -> Array:
    """Return the generalised advantage estimates (GAE), where `decay` is lambda.

    The value after the last round is taken as zero. `values` must be zero past a match's end.
    """
    following = np.concatenate([values[..., 1:], np.zeros_like(values[..., :1])], axis=-1)
    return discounted(rewards + discount * following - values, discount * decay)


def aligned(ours: Array, theirs: Array, discount: float, weight: float) -> Array:
    """Add the opponent's advantage to ours, weighted by our discounted past advantages."""
    # The current round is left out, since its own advantage would undo reciprocity.
    past = _up_to_now(ours, discount) - ours
    return ours + weight * discount * past * theirs


def aligned_by_branches(
    ours: Array, theirs: Array, branches: Array, discount: float, weight: float
) -> Array:
    """Align as `aligned` does, but take our advantages up to this round from `branches`.

    Those are the advantages of alternative moves, each of which was tried in a copy of the match.
    """
    return ours + weight * _up_to_now(branches, discount) * theirs


def moved_baseline(baseline: float, results: Array) -> float:
    """Update a moving average with `results`, giving each the same weight whatever its order."""
    kept = BASELINE_DECAY ** len(results)
    return kept * baseline + (1 - kept) * float(results.mean()) if len(results) else baseline


def _up_to_now(values: Array, discount: float) -> Array:
    return discounted(values[..., ::-1], discount)[..., ::-1]


def entropy_bonuses(turns: list[Turn]) -> Array:
    """Return bonuses that give the gradient of the entropy when they are used as advantages.

    A bonus is an answer's negative log-probability minus a baseline. The baseline is the mean over
    the answers to the same prompt, or over all answers if the prompt has only one.
    """
    surprises = np.array([-sum(turn.sampler_logprobs) for turn in turns], dtype=float)
    by_prompt = defaultdict(list)
    for index, turn in enumerate(turns):
        by_prompt[turn.prompt_ids].append(index)
    bonuses: Array = surprises - (surprises.mean() if turns else 0)
    for indices in by_prompt.values():
        if len(indices) > 1:
            bonuses[indices] = group_advantages(surprises[None, indices], "none")[0]
    return bonuses
