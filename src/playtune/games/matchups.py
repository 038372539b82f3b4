"""Who plays whom outside training. In a game of one seat, there is nobody to meet."""

import random
from collections.abc import Sequence
from dataclasses import replace

from playtune.errors import unknown
from playtune.games.loop import OpponentPlayer, Player, play, play_seated
from playtune.games.types import SELF, Episode, Game, Messages, Split

TEACHER = "random"


def matchup(game: Game, opponents: Sequence[str], seed: int) -> tuple[int, str | None]:
    """The learner's seat and its opponent. Consecutive seeds go round both."""
    if game.seats == 1:
        return 0, None
    lap, seat = divmod(seed, game.seats)
    return seat, opponents[lap % len(opponents)]


def scripted_players(game: Game, names: Sequence[str]) -> dict[str, Player]:
    scripts = game.opponents()
    for name in names:
        if name not in scripts:
            raise unknown("opponent", name, [*scripts, SELF])
    return {name: OpponentPlayer(scripts[name]) for name in names}


def play_fixed(
    game: Game, split: Split, seeds: Sequence[int], ours: Sequence[Player], sampling_seed: int
) -> list[Episode]:
    """Our episode of each match against the evaluation's opponents. `ours` is one player, or one
    for each seat.
    """
    ours = list(ours) * (game.seats // len(ours))
    names = game.evaluation_opponents() if game.seats > 1 else ()
    scripts = scripted_players(game, [name for name in names if name != SELF])
    matchups = [matchup(game, names, seed) for seed in seeds]
    seating = [
        [own if seat == ours_at else scripts.get(name or "", own) for seat, own in enumerate(ours)]
        for ours_at, name in matchups
    ]
    played = play_seated(game, split, seeds, seating, sampling_seed)
    return [
        replace(episodes[seat], opponent=name)
        for episodes, (seat, name) in zip(played, matchups, strict=True)
    ]


def scripted_demonstration(game: Game, seed: int) -> Messages | None:
    """A turn of the opponent called `random` against itself: the format, and no strategy."""
    if TEACHER not in game.opponents():
        return None
    players = [*scripted_players(game, [TEACHER]).values()] * game.seats
    turns = [turn for each in play(game, "train", [seed], players, seed) for turn in each.turns]
    turn = random.Random(seed).choice(turns)
    return [*turn.messages, {"role": "assistant", "content": turn.text}]
