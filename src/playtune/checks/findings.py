"""Turns a check's finding into a stop, a warning or nothing, according to the settings."""

from collections.abc import Callable
from dataclasses import dataclass, field

from playtune.config.settings import Checks
from playtune.games.types import Episode
from playtune.utils.errors import TrainingStopped
from playtune.utils.secrets import without_secrets
from playtune.utils.stopwatch import Stopwatch


@dataclass
class Findings:
    levels: Checks
    say: Callable[[str], None]
    stage: str | None = None
    warnings: list[dict[str, str | None]] = field(default_factory=list)
    count: int = 0
    """The number of calls to `warn`, including those that printed nothing."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    """The time that the checks have taken."""

    def wants(self, *checks: str) -> bool:
        return any(getattr(self.levels, check) != "off" for check in checks)

    def report(self, check: str, message: str) -> None:
        if getattr(self.levels, check) == "stop":
            raise TrainingStopped(f"{message}\nTo continue anyway, pass --set checks.{check}=warn.")
        self.warn(check, message)

    def warn(self, check: str, message: str) -> None:
        """Warn of a finding without stopping the run. Each check warns at most once per stage."""
        self.count += 1
        message = without_secrets(message)
        is_known = any(
            warning["message"] == message
            or (warning["check"], warning["stage"]) == (check, self.stage)
            for warning in self.warnings
        )
        if self.wants(check) and not is_known:
            self.warnings.append({"check": check, "stage": self.stage, "message": message})
            self.say(f"  Warning ({check}): " + message.replace("\n", "\n    "))


def sample_answer(episode: Episode) -> str:
    understood = f"\nThe game read it as: {episode.action:.500}" if episode.action else ""
    return f"One answer: {episode.text!r:.500}{understood}"
