"""A check's result, and the JSON file that holds all the results."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from playtune.storage.documents import write_document

SHOWN_LOG_LINES = 12


@dataclass(frozen=True)
class Check:
    passed: bool | None
    """Whether the check passed, or None if it was skipped."""
    seen: str
    figures: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0
    log: str = ""
    """The end of the check's output, if it failed or ran out of time."""

    def line(self, name: str, log_lines: int | None = None) -> str:
        label = {True: "ok", False: "FAILED", None: "skipped"}[self.passed]
        took = f" ({self.seconds:.0f} s)" if self.seconds >= 1 else ""
        text = "\n".join([self.seen, *self.log.splitlines()[-(log_lines or 0) :]])
        return f"{label:9}{name}{took}: " + text.replace("\n", "\n" + 9 * " ")


def write_checks(path: Path, checks: Mapping[str, Check], **context: Any) -> None:
    write_document(
        path, context | {"checks": {name: asdict(check) for name, check in checks.items()}}
    )
