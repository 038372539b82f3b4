"""Plays the held-out games. They are the same for every model, stage and run seed."""

from collections.abc import Iterator, Sequence

from playtune.backends.base import Backend, Weights
from playtune.games.loop import Player, ScriptedPlayer, play
from playtune.games.types import Control, Episode, Game, Split
from playtune.seeds import derive_seed, seed_globals


def play_validation(backend: Backend, game: Game) -> list[Episode]:
    with backend.player(backend.settings.eval_temperature) as player:
        return _play(game, "validation", backend.settings.validation_games, player)


def play_final(
    backend: Backend, game: Game, controls: Sequence[Control], start: Weights
) -> Iterator[tuple[str, list[Episode]]]:
    """The trained model's episodes, under the name `model`, then those of each rival."""
    count, temperature = backend.settings.final_games, backend.settings.eval_temperature
    with backend.player(temperature) as model:
        yield "model", _play(game, "final", count, model)
        for control in controls:
            player = ScriptedPlayer(control.script) if control.script else model
            yield control.name, _play(control.game or game, "final", count, player)
    for name, weights in (("start", start), ("base", backend.base_weights)):
        with backend.player(temperature, weights) as earlier:
            yield name, _play(game, "final", count, earlier)


def _play(game: Game, split: Split, count: int, player: Player) -> list[Episode]:
    seed_globals(split)
    return play(game, split, range(count), [player], derive_seed(split))
