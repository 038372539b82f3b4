"""A check's result, and the JSON file that holds them all."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from playtune.storage.directory import write_document


@dataclass(frozen=True)
class Check:
    passed: bool | None
    """None if it was skipped."""
    seen: str
    figures: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0
    log: str = ""
    """The end of what a failed one printed."""

    def line(self, name: str) -> str:
        label = {True: "ok", False: "FAILED", None: "skipped"}[self.passed]
        took = f" ({self.seconds:.0f} s)" if self.seconds >= 1 else ""
        details = f"\n{self.log}" if self.log else ""
        return f"{label:9}{name}{took}: " + (self.seen + details).replace("\n", "\n" + 9 * " ")


def write_checks(path: Path, checks: Mapping[str, Check], **context: Any) -> None:
    write_document(
        path, context | {"checks": {name: asdict(each) for name, each in checks.items()}}
    )
