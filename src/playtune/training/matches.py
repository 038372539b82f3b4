"""Plays the matches of a rollout, and rewards them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from playtune.config.settings import FROZEN, GRPO, POOL, SECOND, Distill, seat_name
from playtune.games.loop import Player, matchup, play_seated, with_scores
from playtune.games.random_play import RandomPlay
from playtune.games.rewards import OVERLONG, Reward, compute_rewards, overlong_by_round
from playtune.games.served_player import opponents_named
from playtune.games.trl_style import RewardLog
from playtune.games.types import SELF, Episode, Game
from playtune.models.backends.base import Backend
from playtune.models.choosing import ChoosingPlayer
from playtune.models.player import ModelPlayer
from playtune.models.weights import Weights
from playtune.training.advantages import (
    Array,
    Mask,
)
from playtune.training.auxiliary import AuxiliaryAdapters, Replay
from playtune.training.branches import Branch, play_branches
from playtune.utils.seeds import derive_seed, seed_globals


class Matches(NamedTuple):
    """A rollout's matches.

    A group is one seed and opponent, played several times. A group's matches are consecutive.
    """

    episodes: list[list[Episode]]
    """The episodes, indexed by match and then by seat."""
    learners: list[list[int]]
    """The seats that learn in each match."""
    branches: dict[Branch, Episode]


class Rewards(NamedTuple):
    places: list[tuple[int, int]]
    """The match and seat of each episode that was given to the rewards."""
    parts: dict[str, Array]
    """Each reward's unweighted values, with a row for each of `places` and a column per round."""
    weights: dict[str, float]
    """The weight of each of the stage's rewards. The length penalty is not one of them."""
    total: Array
    """The weighted sum of the rewards, as matches x seats x rounds."""
    of_branches: dict[Branch, Array]
    log: RewardLog


def group_seeds(run_seed: int, stage: GRPO | Distill, number: int, replay: Replay) -> list[int]:
    seeds = replay.seeds(derive_seed(run_seed, stage.name), number, stage.groups)
    return [seed for seed in seeds for _ in range(stage.group_size)]


def play_matches(
    backend: Backend, game: Game, stage: GRPO, auxiliary: AuxiliaryAdapters, number: int
) -> Matches:
    run_seed, timed = backend.spec.seed, backend.stopwatch.part
    seed_globals(run_seed, stage.name, number)
    seeds = group_seeds(run_seed, stage, number, auxiliary.replay)
    matchups = [matchup(game, stage.opponents, seed) for seed in seeds]
    adapters: dict[str, Weights | None] = {SELF: None}
    if auxiliary.pool:
        adapters[POOL] = auxiliary.snapshot_for(number)
    if backend.frozen and FROZEN in stage.opponents:
        adapters[FROZEN] = backend.frozen
    adapters |= {seat_name(seat): adapter for seat, adapter in auxiliary.seats.items()}
    fixed = [name for name in stage.opponents if name not in adapters]
    with (
        timed("sampling"),
        backend.drafting(auxiliary.drafting.in_use),
        backend.players(stage.temperature, list(adapters.values())) as models,
        timed("games"),
    ):
        choosers = _choosing(models, game, stage, backend.spec.max_answer_tokens)
        players = opponents_named(game, fixed) | dict(zip(adapters, choosers, strict=True))
        seated = [_seat(game, players, *pairing) for pairing in matchups]
        seating, learners = [lineup for lineup, _ in seated], [seats for _, seats in seated]
        seed = derive_seed(run_seed, stage.name, number)
        played = play_seated(game, "train", seeds, seating, seed)
        branches = (
            play_branches(game, played, seating, learners, seed + 1) if stage.branches else {}
        )
    labelled = [
        [replace(episode, opponent=name) for episode in match]
        for match, (_, name) in zip(played, matchups, strict=True)
    ]
    return Matches(labelled, learners, branches)


def _choosing(models: list[ModelPlayer], game: Game, stage: GRPO, cap: int) -> Sequence[Player]:
    if stage.legal_moves == "off":
        return models
    moves_of = RandomPlay.of(game).moves if stage.legal_moves == "drawn" else attrgetter("choices")
    return [ChoosingPlayer(model, moves_of, cap) for model in models]


def _seat(
    game: Game, players: dict[str, Player], ours: int, opponent: str | None
) -> tuple[list[Player], list[int]]:
    seats = list(range(game.seats))
    if opponent in (None, SELF):
        return [players[SELF]] * game.seats, seats
    if opponent == SECOND:
        return [players[seat_name(seat) if seat else SELF] for seat in seats], seats
    return [players[SELF if seat == ours else opponent or SELF] for seat in seats], [ours]


def reward_matches(
    matches: Matches, rewards: Sequence[Reward], stage: GRPO, cap: int, log: RewardLog | None = None
) -> Rewards:
    played, learners, branches = matches
    seats = range(len(played[0]))
    # Order the episodes by group and then by seat, as TRL-style rewards expect. Advantage Alignment
    # needs the opponent's rewards too.
    places = [
        (match, seat)
        for first in range(0, len(played), stage.group_size)
        for seat in (seats if stage.judges_all_seats else learners[first])
        for match in range(first, first + stage.group_size)
    ]
    log = log or RewardLog()
    episodes = [played[match][seat] for match, seat in places]
    parts, totals = rewards_by_round(rewards, stage, cap, episodes, log)
    # An answer that no reward applies to gets its group's mean, so it does not move the baseline.
    judged = is_judged(table[:, 0] for table in parts.values()).reshape(-1, stage.group_size)
    for group, has_reward in zip(np.split(totals, len(judged)), judged, strict=True):
        if has_reward.any() and not has_reward.all():
            group[~has_reward] = group[has_reward].mean(axis=0)
    total = np.zeros((len(played), len(seats), totals.shape[1]))
    total[tuple(np.transpose(places))] = totals
    others, unlogged = [*branches.values()], RewardLog(log.step, log.steps)
    of_branches = rewards_by_round(rewards, stage, cap, others, unlogged)[1] if branches else ()
    by_branch = dict(zip(branches, of_branches, strict=True))
    weights = {reward.name: reward.weight for reward in rewards}
    return Rewards(places, parts, weights, total, by_branch, log)


def is_judged(tables: Iterable[Array]) -> Mask:
    return np.asarray(~np.isnan(list(tables)).all(axis=0))


def score_matches(game: Game, matches: Matches, log: RewardLog) -> Matches:
    """Score the episodes of a single-seat game, such as a dataset, all together.

    This must come before the rewards, which may read the score.
    """
    if game.seats > 1:
        return matches
    scored = with_scores(game, [episode for [episode] in matches.episodes], log)
    return matches._replace(episodes=[[episode] for episode in scored])


def rewards_by_round(
    rewards: Sequence[Reward], stage: GRPO, cap: int, episodes: list[Episode], log: RewardLog
) -> tuple[dict[str, Array], Array]:
    """Return each reward unweighted, and the rewards' weighted sum, as episodes x rounds."""
    computed = zip(rewards, compute_rewards(rewards, episodes, log), strict=True)
    judged = {reward.name: (reward.weight, values) for reward, values in computed}
    if stage.overlong_tokens:
        penalties = [overlong_by_round(episode, cap, stage.overlong_tokens) for episode in episodes]
        judged[OVERLONG] = stage.overlong_penalty, penalties
    parts = {}
    for name, (_, by_round) in judged.items():
        parts[name] = np.zeros((len(episodes), max(map(len, by_round))))
        for line, values in zip(parts[name], by_round, strict=True):
            line[: len(values)] = values
    return parts, np.nansum([weight * parts[name] for name, (weight, _) in judged.items()], axis=0)
