"""Keeps runs of other settings or older code out of an ablation's result."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from playtune.errors import BadInput
from playtune.runs.claims import lock
from playtune.runs.order import Order
from playtune.runs.plan import make_plan
from playtune.runs.resume import begun_run, changed_settings, edited_files


def outdated_runs(orders: Sequence[Order]) -> dict[Path, str]:
    """Those whose reward, game or data has been edited, each with the reason."""
    found, fingerprints = {}, {}
    for order in orders:
        if not order.out or not (config := begun_run(order.out)):
            continue
        if refused := changed_settings(config, order.settings)[1]:
            raise BadInput(f"In {order.out}, {refused[0]}. Rename the arm, or pass another --out.")
        try:
            if (arm := order.out.parent) not in fingerprints:  # they are the same for all seeds
                fingerprints[arm] = make_plan(order.settings).fingerprints()
        except BadInput as error:
            found[order.out] = str(error)
        else:
            if edited := edited_files(config, fingerprints[arm]):
                found[order.out] = f"{edited[0]} has changed."
    return found


def set_aside(run: Path) -> Path:
    os.close(lock(run))  # a job of an earlier command may still be in it
    names = (run.with_name(f"{run.name}.outdated{number}") for number in itertools.count(1))
    return run.rename(next(each for each in names if not each.exists()))
