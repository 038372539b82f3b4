"""Begins a run as a copy of one that has trained its first stages."""

import shutil
from collections.abc import Mapping

from playtune.errors import BadInput
from playtune.runs.claims import LOCK, writable
from playtune.runs.directory import RunDirectory
from playtune.runs.order import Order
from playtune.runs.resume import files_not_among, require_config

_NOT_INHERITED = shutil.ignore_patterns(LOCK, "summary.json", "report.html")


def fork(order: Order, fingerprints: Mapping[str, str]) -> None:
    assert order.out and order.trunk
    used = require_config(order.trunk)["fingerprints"]
    if changed := files_not_among(used, fingerprints):
        raise BadInput(f"{changed[0]} has changed since {order.trunk} was trained with it.")
    draft = order.out.with_name(f"{order.out.name}.partial")
    with writable():
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(order.trunk, draft, ignore=_NOT_INHERITED)
        with RunDirectory(draft) as directory:
            directory.write_config(order.settings, order.flags, fingerprints)
            directory.log(f"\nAll of the above is shared with other runs, in {order.trunk}\n")
        draft.rename(order.out)
