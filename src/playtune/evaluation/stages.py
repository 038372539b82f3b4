"""Compares the weights after each stage with earlier weights, on the validation games."""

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
    # A loss should be rolled back even if a rare large gain might offset it. The range is therefore
    # only the largest difference observed.
    largest = max(abs(a.score - b.score) for a, b in zip(ours, theirs, strict=True))
    yardstick = Yardstick(0, largest, closed)
    # With too few units no interval can exclude zero, but a loss should still be rolled back. Every
    # game then counts as a unit.
    if yardstick.units(ours, theirs) < fewest_units():
        yardstick = replace(yardstick, closed=True)
    gain, rises = yardstick.lead(ours, theirs), faults(ours, theirs, yardstick)
    lost = below_zero(gain) or bool(clear_faults(rises))
    return {"before": before, "gain": gain, "faults": rises, "lost": lost}


def is_by_faults(comparison: StageComparison) -> bool:
    """Return whether the earlier model gave far more invalid answers.

    A game may score an invalid answer above a bad move. The earlier model can then lead without
    playing better, so the run should not roll back to it.
    """
    return comparison["faults"]["invalid"]["mean"] <= -0.25


def what_to_check(lost: Stage) -> str:
    taught_by = {"sft": "traces", "grpo": "rewards", "distill": "teacher's answers"}[lost.kind]
    return f"Check that its {taught_by} favour good play, or lower its learning rate."


def describe_place(place: StageStep) -> str:
    if place == BASE:
        return "the base model"
    return f"{place['stage']} at step {place['step']}" if place["step"] else "the start"


def describe_comparison(comparison: StageComparison) -> str:
    score = (
        f"Against {describe_place(comparison['before'])}: score {show_interval(comparison['gain'])}"
    )
    return "; ".join(filter(None, [score, describe_faults(comparison["faults"])]))
