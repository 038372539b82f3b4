"""The survey's JSON file. It extends doctor's format, and is the only state between calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from playtune.diagnostics.doctor.results import Check, write_checks
from playtune.storage.documents import FORMAT
from playtune.utils.errors import ConfigError
from playtune.utils.files import read_text

NOT_REACHED = Check(None, "it was not reached")


@dataclass
class Record:
    path: Path
    asked: dict[str, str]
    """The requested profile and model, which must be the same in all calls."""
    checks: dict[str, Check]
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each call's machine, versions and seconds, and the checks that it ran."""
    parts_ended: list[str] = field(default_factory=list)
    done: bool = False

    @classmethod
    def open(cls, path: Path, asked: Mapping[str, str], names: Sequence[str]) -> Self:
        """Continue the survey in `path`, or begin a new one. Never overwrite any other file."""
        if not path.exists() or not path.stat().st_size:
            return cls(path, dict(asked), dict.fromkeys(names, NOT_REACHED))
        try:
            stored = json.loads(read_text(path))
            record = cls(
                path,
                {key: stored[key] for key in asked},
                {name: Check(**check) for name, check in stored["checks"].items()},
                [call | {"seconds": float(call["seconds"])} for call in stored["calls"]],
                list(stored["parts_ended"]),
                stored["done"],
            )
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is {stored['format']}, not {FORMAT}")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"{path} is not a survey's file, or it is damaged ({error!r}). It was not changed. "
                "Copy the survey's file there again, or pass a new file to --json."
            ) from error
        record._require_same(asked, names)
        return record

    def _require_same(self, asked: Mapping[str, str], names: Sequence[str]) -> None:
        changes = [
            f"--{key} {stored}, not {asked[key]}"
            for key, stored in self.asked.items()
            if stored != asked[key]
        ]
        if set(names) != set(self.checks):
            changes.append(f"other checks ({', '.join(self.checks)})")
        if changes:
            raise ConfigError(
                f"The survey in {self.path} was begun with {', and with '.join(changes)}. Use the "
                "same options again, or pass a new file to --json."
            )

    @property
    def seconds(self) -> float:
        return float(sum(call["seconds"] for call in self.calls))

    def save(self) -> None:
        progress = {"done": self.done, "calls": self.calls, "parts_ended": self.parts_ended}
        write_checks(self.path, self.checks, **self.asked, **progress)
