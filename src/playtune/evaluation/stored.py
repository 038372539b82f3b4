"""Reads the episodes that a run has stored."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from playtune.errors import BadInput


def read_lines(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """Nothing from a missing file, or from a line that a kill has torn."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - last_bytes, 0) if last_bytes else 0)
        for line in file:
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def final_scores(run: Path, count: int) -> dict[Hashable, float]:
    """The mean of each independent unit of the final games."""
    by_unit = defaultdict(list)
    for each in read_lines(file := run / "episodes/final_model.jsonl"):
        by_unit[each["seed"] if each["unit"] is None else each["unit"]].append(each["score"])
    if sum(map(len, by_unit.values())) != count:
        raise BadInput(f"{file} does not hold its {count} games. Restore it, or run that again.")
    return {unit: fmean(own) for unit, own in by_unit.items()}
