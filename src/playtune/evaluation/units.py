"""Which games of an evaluation are independent evidence."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from playtune.games.types import Episode
from playtune.storage.directory import episode_record
from playtune.utils.files import as_json


class Played(NamedTuple):
    """What statistics need of a game, live or stored."""

    unit: Hashable
    """As the game declares it, or else the seed."""
    course: bytes
    """A digest of all that happened. Games that agree in it are one game, dealt again."""
    score: float
    valid: bool
    cut_off: bool


def played(episodes: Iterable[Episode]) -> list[Played]:
    return [stored_game(json.loads(as_json(episode_record(each)))) for each in episodes]


def stored_game(record: Mapping[str, Any]) -> Played:
    seed, turns = record["seed"], record["turns"]
    facts = {name: value for name, value in record["facts"].items() if "seed" not in name.lower()}
    seen = [(turn["messages"], turn["text"]) for turn in turns]
    course = repr((record["seat"], record.get("opponent"), seen, record["score"], facts))
    return Played(
        unit=seed if record["unit"] is None else record["unit"],
        course=hashlib.sha256(course.encode(errors="replace")).digest(),
        score=record["score"],
        valid=record["valid"],
        cut_off=any(turn["truncated"] for turn in turns),
    )


def by_independent_unit(games: Sequence[Played], values: Iterable[float]) -> list[list[float]]:
    """The mean of each declared unit, together with those whose games went exactly alike."""
    courses, own_values = defaultdict(set), defaultdict(list)
    for game, value in zip(games, values, strict=True):
        courses[game.unit].add(game.course)
        own_values[game.unit].append(value)
    alike = defaultdict(list)
    for unit, own in courses.items():
        alike[frozenset(own)].append(fmean(own_values[unit]))
    return list(alike.values())


def count_units(games: Sequence[Played]) -> int:
    return len(by_independent_unit(games, (0.0 for _ in games)))


def told_apart_by(ours: Sequence[Played], earlier: Sequence[Played]) -> list[Played]:
    """For finding a loss: a model that has collapsed into one answer makes all games look alike."""
    return [a._replace(course=a.course + b.course) for a, b in zip(ours, earlier, strict=True)]
