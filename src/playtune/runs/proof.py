"""The final evaluation: plays it, stores its games, and shows the result."""

from typing import Any

from playtune.backends.base import Backend, Weights
from playtune.distilling.holdout import closeness, measure_distance
from playtune.distilling.teachers import Teacher
from playtune.evaluation.holdout import Played, play_final, play_rival
from playtune.evaluation.results import compare, verdict
from playtune.evaluation.table import final_table
from playtune.games.types import Game
from playtune.runs.directory import RunDirectory


def prove(
    backend: Backend,
    game: Game,
    start: Weights,
    second: Weights | None,
    teacher: Teacher | None,
    directory: RunDirectory,
) -> dict[str, Any]:
    """Returns its entries in summary.json."""
    directory.say(f"\nPlaying {backend.settings.final_games} final games")
    controls, played = game.controls(), {}

    def keep(name: str, own: Played) -> None:
        played[name] = own
        directory.add_episodes(f"final_{name}", own.episodes)
        directory.say(f"  {name} has played")

    for name, own in play_final(backend, game, controls, by_seat(second), start):
        keep(name, own)
    if teacher:
        keep("teacher", play_rival(teacher.backend, teacher.weights, game))
    required = [control.name for control in controls if control.required]
    episodes, odds = played.pop("model")
    rivals = {name: own.episodes for name, own in played.items()}
    final = compare(game, episodes, rivals, required, odds)
    if teacher:
        then, now = (measure_distance(backend, w, teacher, game, "final") for w in (start, None))
        final["metrics"] |= then.metrics("_start") | now.metrics()
        final["reverse_kl"] = closeness(then, now)
    directory.say(f"\n{final_table(final)}")
    return {"final": final, "verdict": verdict(final)}


def by_seat(second: Weights | None) -> list[Weights | None]:
    return [None, second] if second else [None]
