"""Each stage against earlier weights, on the validation games."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

from playtune.config.settings import Stage
from playtune.evaluation.intervals import Interval, below_zero, fewest_units
from playtune.evaluation.played import Played, Yardstick
from playtune.evaluation.results import Faults, clear_faults, faults
from playtune.evaluation.stored import BASE
from playtune.evaluation.table import describe_faults, show_interval
from playtune.storage.directory import StageStep


class StageComparison(TypedDict):
    before: StageStep
    gain: Interval
    faults: Faults
    lost: bool


class StageResult(TypedDict):
    name: str
    planned: int
    steps: int
    ended_early: str | None
    comparison: StageComparison | None
    rolled_back_to: StageStep | None


def compare_stage(
    ours: Sequence[Played], theirs: Sequence[Played], before: StageStep, closed: bool
) -> StageComparison:
    # A loss should be undone even if a rare windfall might make up for it, so the range is narrow.
    largest = max(abs(a.score - b.score) for a, b in zip(ours, theirs, strict=True))
    yardstick = Yardstick(0, largest, closed)
    # A game of a few cases proves nothing, but a loss on those cases is still one to undo.
    if yardstick.units(ours, theirs) < fewest_units():
        yardstick = replace(yardstick, closed=True)
    gain, found = yardstick.lead(ours, theirs), faults(ours, theirs, yardstick)
    lost = below_zero(gain) or bool(clear_faults(found))
    return {"before": before, "gain": gain, "faults": found, "lost": lost}


def is_by_faults(found: StageComparison) -> bool:
    """Tell whether the earlier model gave far more invalid answers.

    A game may score no move above a bad move, and such a model is no place to go on from.
    """
    return found["faults"]["invalid"]["mean"] <= -0.25


def what_to_check(lost: Stage) -> str:
    taught_by = {"sft": "traces", "grpo": "rewards", "distill": "teacher's answers"}[lost.kind]
    return f"Check that its {taught_by} favour good play, or lower its learning rate."


def describe_place(place: StageStep) -> str:
    if place == BASE:
        return "the base model"
    return f"{place['stage']} at step {place['step']}" if place["step"] else "the start"


def describe_comparison(found: StageComparison) -> str:
    score = f"Against {describe_place(found['before'])}: score {show_interval(found['gain'])}"
    return "; ".join(filter(None, [score, describe_faults(found["faults"])]))
