"""The final evaluation: plays it, stores its games, and shows the result."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from playtune.backends.base import Backend, Weights
from playtune.distilling.holdout import closeness, measure_distance
from playtune.distilling.teachers import Teacher
from playtune.errors import Stopped
from playtune.evaluation.holdout import Played, play_final, play_rival
from playtune.evaluation.results import compare, verdict
from playtune.evaluation.table import final_table
from playtune.games.types import Episode, Picture
from playtune.runs.directory import RunDirectory
from playtune.runs.plan import Plan

_SHOWN = ("start", "model")


def prove(
    backend: Backend,
    plan: Plan,
    start: Weights,
    second: Weights | None,
    teacher: Teacher | None,
    directory: RunDirectory,
) -> dict[str, Any]:
    """Returns its entries in summary.json."""
    directory.say(f"\nPlaying {backend.settings.final_games} final games")
    game, played = plan.game, {}
    controls = game.controls()

    def keep(name: str, own: Played) -> None:
        played[name] = own
        rewards = _rewards(plan, own.episodes) if name in _SHOWN else {}
        directory.add_episodes(f"final_{name}", own.episodes, rewards)
        directory.say(f"  {name} has played")

    for name, own in play_final(backend, game, controls, by_seat(second), start):
        keep(name, own)
    if teacher:
        keep("teacher", play_rival(teacher.backend, teacher.weights, game))
    pictures: dict[str, dict[str, Picture]] = defaultdict(dict)
    for name in _SHOWN:
        for title, picture in game.pictures(played[name].episodes).items():
            pictures[title][name] = picture
    required = [control.name for control in controls if control.required]
    episodes, odds = played.pop("model")
    rivals = {name: own.episodes for name, own in played.items()}
    final = compare(game, episodes, rivals, required, odds)
    if teacher:
        then, now = (measure_distance(backend, w, teacher, game, "final") for w in (start, None))
        final["metrics"] |= then.metrics("_start") | now.metrics()
        final["reverse_kl"] = closeness(then, now)
    directory.say(f"\n{final_table(final)}")
    return {"final": final, "verdict": verdict(final), "pictures": dict(pictures)}


def _rewards(plan: Plan, episodes: list[Episode]) -> dict[str, list[float]]:
    """Those of the last stage that has any, for the report. One may not fit the final games."""
    rewards = [each.rewards for each in plan.stages if each.rewards and each.stage.steps]
    values = {}
    for reward in rewards[-1] if rewards else ():
        with suppress(Stopped):
            values[reward.name] = reward(episodes)
    return values


def by_seat(second: Weights | None) -> list[Weights | None]:
    return [None, second] if second else [None]
