"""Fewer rows with the same GRPO loss and gradient."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from playtune.config.settings import GRPO
from playtune.model.rows import Ids, Row


def needed_rows(stage: GRPO, rows: Sequence[Row]) -> list[Row]:
    """Merges identical rows, and leaves out those that no term of the loss needs."""
    # The loss is linear in the advantage, except that clipping treats its two signs differently.
    can_clip = stage.updates_per_rollout > 1
    alike: dict[tuple[Ids, Ids, int], list[Row]] = defaultdict(list)
    for row in rows:
        sign = (row.advantage > 0) - (row.advantage < 0)
        alike[row.prompt, row.answer, sign if can_clip else 0].append(row)
    merged = [
        replace(copies[0], advantage=_mean([row.advantage for row in copies]), copies=len(copies))
        for copies in alike.values()
    ]
    return merged if stage.kl_weight else [row for row in merged if row.advantage]


def _mean(advantages: Sequence[float]) -> float:
    """Exactly zero where they cancel but for rounding."""
    total = math.fsum(advantages)
    return total / len(advantages) if abs(total) > 1e-12 * max(map(abs, advantages)) else 0.0
