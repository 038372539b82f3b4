"""A run as it was asked for."""

from dataclasses import dataclass
from pathlib import Path

from playtune.config.settings import Settings
from playtune.runs.resume import Flags


@dataclass(frozen=True)
class Order:
    settings: Settings
    flags: Flags
    why_profile: str
    out: Path | None
    resume: bool
    stop_after: int | None = None
    """So many stages, for other runs to go on from."""
    trunk: Path | None = None
    """Such a run, to begin as a copy of."""
    start: str | None = None
    """Where there are no stages, the adapter to compare with. Otherwise it is the base model."""
