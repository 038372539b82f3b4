"""Begins a run as a copy of one that has trained its first stages."""

import shutil
from collections.abc import Mapping

from playtune.runs.claims import LOCK, writable
from playtune.runs.directory import RunDirectory
from playtune.runs.order import Order

_NOT_INHERITED = shutil.ignore_patterns(LOCK, "summary.json", "report.html")


def fork(order: Order, fingerprints: Mapping[str, str]) -> None:
    assert order.out and order.trunk
    draft = order.out.with_name(f"{order.out.name}.partial")
    with writable():
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(order.trunk, draft, ignore=_NOT_INHERITED)
        with RunDirectory(draft) as directory:
            directory.write_config(order.settings, order.flags, fingerprints)
            directory.log(f"\nAll of the above is shared with other runs, in {order.trunk}\n")
        draft.rename(order.out)
