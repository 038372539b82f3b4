"""Plays the held-out games. They are the same for every model, stage and run seed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from playtune.backends.base import Backend, Weights, adapter_distance
from playtune.evaluation.odds import Odds, answer_odds
from playtune.games.loop import Player, ScriptedPlayer
from playtune.games.matchups import play_fixed
from playtune.games.types import Control, Episode, Game, Split
from playtune.seeds import derive_seed, seed_globals

Adapters = Sequence[Weights | None]
"""One for all seats, or one for each. None is the live adapter."""


class Played(NamedTuple):
    episodes: list[Episode]
    odds: Odds | None = None


def play_validation(backend: Backend, game: Game, ours: Adapters) -> Played:
    with backend.players(backend.settings.eval_temperature, ours) as players:
        episodes = _play(game, "validation", backend.settings.validation_games, players)
        return Played(episodes, _odds(backend, game, players[0]))


def play_final(
    backend: Backend, game: Game, controls: Sequence[Control], ours: Adapters, start: Weights
) -> Iterator[tuple[str, Played]]:
    """The trained model's episodes, under the name `model`, then those of each rival."""
    count, temperature = backend.settings.final_games, backend.settings.eval_temperature
    with backend.players(temperature, ours) as model:
        yield "model", Played(_play(game, "final", count, model), _odds(backend, game, model[0]))
        for control in controls:
            players: Sequence[Player] = (
                [ScriptedPlayer(control.script)] if control.script else model
            )
            yield control.name, Played(_play(control.game or game, "final", count, players))
    yield "start", (before := play_rival(backend, start, game))
    differs = adapter_distance(start, backend.base_weights)
    yield "base", play_rival(backend, backend.base_weights, game) if differs else before


def play_rival(backend: Backend, weights: Weights | None, game: Game) -> Played:
    with backend.player(backend.settings.eval_temperature, weights) as player:
        return Played(_play(game, "final", backend.settings.final_games, [player]))


def _play(game: Game, split: Split, count: int, players: Sequence[Player]) -> list[Episode]:
    seed_globals(split)
    return play_fixed(game, split, range(count), players, derive_seed(split))


def _odds(backend: Backend, game: Game, player: Player) -> Odds:
    return answer_odds(player, game.situations(), not backend.settings.eval_temperature)
