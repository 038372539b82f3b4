"""Plays and judges one rollout."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from playtune.backends.base import Backend, Weights
from playtune.config.settings import GRPO, POOL, SECOND, Distill
from playtune.games.loop import Player, play_seated
from playtune.games.matchups import matchup, scripted_players
from playtune.games.rewards import Reward
from playtune.games.types import SELF, Episode, Game
from playtune.seeds import derive_seed, seed_globals
from playtune.training.advantages import Array
from playtune.training.branches import Branch, play_branches
from playtune.training.cast import Cast
from playtune.training.credit import assign_credit
from playtune.training.rollout import Rollout

Matches = list[list[Episode]]


def collect(
    backend: Backend, game: Game, rewards: Sequence[Reward], stage: GRPO, cast: Cast, number: int
) -> Rollout:
    """The stage's rollout with this number. A group is one deal and opponent, played many times."""
    played, learners, branches = _play(backend, game, stage, cast, number)
    # By group, then seat, as rewards in TRL's style expect. Alignment judges the opponent too.
    places = [
        (match, seat)
        for first in range(0, len(played), stage.group_size)
        for seat in (range(game.seats) if stage.judges_both_seats else learners[first])
        for match in range(first, first + stage.group_size)
    ]
    with backend.stopwatch.part("rewards"):
        parts, totals = _judge(rewards, [played[match][seat] for match, seat in places])
        branch_totals = _judge(rewards, list(branches.values()))[1] if branches else np.zeros(0)
    by_round = np.zeros((len(played), game.seats, totals.shape[1]))
    by_round[tuple(np.transpose(places))] = totals
    branch_rewards = dict(zip(branches, branch_totals, strict=True))
    with backend.stopwatch.part("reference" if cast.critic else "rewards"):
        credit = assign_credit(
            stage, played, learners, by_round, branch_rewards, cast, backend.chat
        )
    ours = [index for index, (match, seat) in enumerate(places) if seat in learners[match]]
    return Rollout(
        stage,
        [played[match][seat] for match, seat in (places[index] for index in ours)],
        {name: own[ours].sum(axis=1).reshape(-1, stage.group_size) for name, own in parts.items()},
        totals[ours].sum(axis=1).reshape(-1, stage.group_size),
        number,
        np.array([credit.advantages[places[index]] for index in ours]),
        credit.baselines,
        credit.value_targets,
    )


def group_seeds(run_seed: int, stage: GRPO | Distill, number: int) -> list[int]:
    """Consecutive, so that kinds of match, seats and opponents are dealt evenly."""
    first = derive_seed(run_seed, stage.name) + number * stage.groups
    return [first + group for group in range(stage.groups) for _ in range(stage.group_size)]


def _play(
    backend: Backend, game: Game, stage: GRPO, cast: Cast, number: int
) -> tuple[Matches, list[list[int]], dict[Branch, Episode]]:
    """Also returns the seats that learn in each match, and its branches."""
    run_seed, timed = backend.settings.seed, backend.stopwatch.part
    seed_globals(run_seed, stage.name, number)
    seeds = group_seeds(run_seed, stage, number)
    matchups = [matchup(game, stage.opponents, seed) for seed in seeds]
    adapters: dict[str, Weights | None] = {SELF: None}
    if cast.pool:
        adapters[POOL] = cast.snapshot_for(number)
    if SECOND in cast.trained:
        adapters[SECOND] = cast.trained[SECOND]
    scripted = [name for name in stage.opponents if name not in adapters]
    with (
        timed("sampling"),
        backend.players(stage.temperature, list(adapters.values())) as models,
        timed("games"),
    ):
        players = scripted_players(game, scripted) | dict(zip(adapters, models, strict=True))
        seated = [_seat(game, players, *each) for each in matchups]
        seating, learners = [own for own, _ in seated], [seats for _, seats in seated]
        seed = derive_seed(run_seed, stage.name, number)
        played = play_seated(game, "train", seeds, seating, seed)
        branches = (
            play_branches(game, played, seating, learners, seed + 1) if stage.branches else {}
        )
    labelled = [
        [replace(episode, opponent=name) for episode in match]
        for match, (_, name) in zip(played, matchups, strict=True)
    ]
    return labelled, learners, branches


def _seat(
    game: Game, players: dict[str, Player], ours: int, opponent: str | None
) -> tuple[list[Player], list[int]]:
    seats = list(range(game.seats))
    if opponent in (None, SELF):
        return [players[SELF]] * game.seats, seats
    if opponent == SECOND:
        return [players[SELF], players[SECOND]], seats
    return [players[SELF if seat == ours else opponent or SELF] for seat in seats], [ours]


def _judge(rewards: Sequence[Reward], episodes: list[Episode]) -> tuple[dict[str, Array], Array]:
    """Episodes x rounds: each reward unweighted, and their weighted sum."""
    parts = {}
    for reward in rewards:
        by_round = reward.by_round(episodes)
        parts[reward.name] = np.zeros((len(episodes), max(map(len, by_round))))
        for line, values in zip(parts[reward.name], by_round, strict=True):
            line[: len(values)] = values
    return parts, np.sum([each.weight * parts[each.name] for each in rewards], axis=0)
