"""Chooses the games that a report shows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playtune.evaluation.stored import read_lines

Record = dict[str, Any]

_LAST_BYTES = 2**23
_MOST_TURNS = 12


@dataclass(frozen=True)
class Exhibit:
    title: str
    sides: dict[str, Record]
    """One game, by who played it."""


def exhibits(run: Path) -> list[Exhibit]:
    """From the final games, or else from the last ones that a stopped run played."""
    after, before = (
        list(read_lines(run / f"episodes/final_{n}.jsonl")) for n in ("model", "start")
    )
    if after and len(after) == len(before):
        return _paired(before, after, ("Before", "After"), "final game")
    found = []
    validation = list(read_lines(run / "episodes/validation.jsonl"))
    if validation and (steps := (validation[0]["step"], validation[-1]["step"]))[0] < steps[1]:
        before, after = ([each for each in validation if each["step"] == step] for step in steps)
        found = _paired(before, after, (f"Step {steps[0]}", f"Step {steps[1]}"), "validation game")
    logs = [list(read_lines(each, _LAST_BYTES)) for each in run.glob("episodes/train_*.jsonl")]
    if latest := max(filter(None, logs), key=lambda own: own[-1]["step"], default=None):
        group = [each for each in latest if each["step"] == latest[-1]["step"]]
        sides = {"Best": max(group, key=_score), "Worst": min(reversed(group), key=_score)}
        found.insert(0, Exhibit(f"Answers in training, at step {latest[-1]['step']}", sides))
    return found


def _paired(
    before: list[Record], after: list[Record], names: tuple[str, str], what: str
) -> list[Exhibit]:
    pairs = list(zip(before, after, strict=False))
    by_gain = sorted(pairs, key=lambda pair: _score(pair[1]) - _score(pair[0]))
    by_score = sorted(pairs, key=lambda pair: _score(pair[1]))
    chosen = {
        f"The {what} with the median gain": by_gain[len(pairs) // 2],
        f"The {what} with the largest gain": by_gain[-1],
        f"The best {what}": by_score[-1],
        f"The worst {what}": by_score[0],
    }
    return [Exhibit(title, dict(zip(names, pair, strict=True))) for title, pair in chosen.items()]


def _score(record: Record) -> float:
    return float(record["score"])


def exchanges(record: Record) -> list[Record | None]:
    """Each turn's last message and answer. None stands for the middle of a long match."""
    turns: list[Record | None] = record["turns"]
    half = _MOST_TURNS // 2
    return turns if len(turns) <= _MOST_TURNS else [*turns[:half], None, *turns[-half:]]
