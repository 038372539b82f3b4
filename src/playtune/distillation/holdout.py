"""Measures the reverse KL from a student to its teacher, on the student's held-out answers."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch

from playtune.distillation.answers import repetition_ratio, sample_episodes, samples_of, turns_of
from playtune.distillation.losses import kl
from playtune.distillation.teachers import Teacher
from playtune.distillation.tiles import read
from playtune.evaluation.intervals import Interval, interval
from playtune.evaluation.played import mean_by_unit, unit_of
from playtune.evaluation.results import Closeness
from playtune.games.types import Episode, Game, Split
from playtune.models.backends.base import Backend
from playtune.models.weights import Weights
from playtune.utils.seeds import derive_seed

_EPISODES_AT_ONCE = 64


class Distance(NamedTuple):
    by_game: list[tuple[Hashable, float]]
    """For each game, its unit and its mean reverse KL per token."""
    rep_ratio: float

    def metrics(self, suffix: str = "") -> dict[str, float]:
        mean = _by_unit(self.by_game)["mean"]
        return {f"reverse_kl{suffix}": mean, f"rep_ratio{suffix}": self.rep_ratio}


def measure_distance(
    student: Backend, weights: Weights | None, teacher: Teacher, game: Game, split: Split
) -> Distance:
    count = student.spec.games_in(split)
    episodes = sample_episodes(student, weights, game, split, range(count), derive_seed(split))
    values: list[float] = []
    for first in range(0, count, _EPISODES_AT_ONCE):
        values += _mean_kls(student, weights, teacher, episodes[first : first + _EPISODES_AT_ONCE])
    by_game = list(zip(map(unit_of, episodes), values, strict=True))
    return Distance(by_game, repetition_ratio(turns_of(episodes)))


def _mean_kls(
    student: Backend, weights: Weights | None, teacher: Teacher, episodes: list[Episode]
) -> list[float]:
    rows = samples_of(turns_of(episodes))
    readings = read(student, weights, rows), teacher.read(turns_of(episodes))
    size = min(len(reading.head) for reading in readings)
    ours, theirs = (reading.of(range(len(rows)), size) for reading in readings)
    terms = torch.cat([kl(ours.logprobs(tile), theirs.logprobs(tile)) for tile in ours.tiles()])
    lengths = [sum(len(turn.answer_ids) for turn in episode.turns) for episode in episodes]
    return [float(kls.sum()) / max(len(kls), 1) for kls in terms.split(lengths)]


def closeness(start: Distance, now: Distance) -> Closeness:
    """Return how far the reverse KL has fallen, both in absolute terms and as a share."""
    pairs = [(unit, a, b) for (unit, a), (_, b) in zip(start.by_game, now.by_game, strict=True)]
    fall, before = _by_unit((unit, a - b) for unit, a, b in pairs), _by_unit(start.by_game)["mean"]
    if before <= 0:
        return {"fall": fall, "share": None}
    # The share is a ratio of means, so the delta method linearises it around its estimate.
    share = fall["mean"] / before
    linear = ((unit, share + (a - b - share * a) / before) for unit, a, b in pairs)
    return {"fall": fall, "share": _by_unit(linear)}


def _by_unit(values: Iterable[tuple[Hashable, float]]) -> Interval:
    means = list(mean_by_unit(values).values())
    return interval(means, min(0.0, *means), max(0.0, *means))
