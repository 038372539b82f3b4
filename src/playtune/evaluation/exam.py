"""The settings that decide which final games are played, and how."""

from typing import Any

from playtune.config.settings import Settings


def exam(settings: Settings) -> dict[str, Any]:
    """With keys as for `--set`."""
    options = {f"game.{name}": value for name, value in settings.game.items()}
    return options | settings.model_dump(include={"final_games", "eval_temperature"})
