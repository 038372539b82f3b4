"""Reads a run's stored evaluation games, and the settings that determined them."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from playtune.config.settings import Settings
from playtune.evaluation.played import Played, Record, mean_by_unit, stored_game
from playtune.games.types import Messages
from playtune.storage.directory import StageStep
from playtune.utils.errors import ConfigError
from playtune.utils.files import read_lines

BASE: StageStep = {"stage": "base", "step": -1}
"""The model without an adapter, as a target for a rollback."""


def final_games(run: Path, count: int) -> list[Played]:
    return list(map(stored_game, final_records(run, count)))


def final_records(run: Path, count: int) -> list[Record]:
    games: list[Record] = list(read_lines(file := run / "episodes/final_model.jsonl"))
    if len(games) != count:
        raise ConfigError(
            f"{file} should hold {count} games, but does not. Restore it, or repeat that run."
        )
    return games


def judged_prompts(run: Path) -> list[Messages]:
    """Return the distinct prompts of the final games, or else of validation or of training."""
    for pattern in ("final_model", "validation", "train_*"):
        games = (
            game for file in run.glob(f"episodes/{pattern}.jsonl") for game in read_lines(file)
        )
        if prompts := [turn["messages"] for game in games for turn in game["turns"]]:
            return list({repr(messages): messages for messages in prompts}.values())
    return []


def final_scores(run: Path, count: int) -> dict[Hashable, float]:
    """Return the mean score of each declared unit of the final games."""
    return mean_by_unit((game.unit, game.score) for game in final_games(run, count))


def validation_games(run: Path, step: int) -> list[Played]:
    name = "validation_base" if step == BASE["step"] else "validation"
    records = read_lines(run / f"episodes/{name}.jsonl")
    return [stored_game(record) for record in records if record["step"] == step]


def eval_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that determine the final games, with the keys that `--set` takes."""
    options = {f"game.{name}": value for name, value in settings.game.items()}
    names = {"final_games", "eval_temperature", "frozen", "group_rows"}
    return options | settings.model_dump(include=names)


def verdict_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that determine the final games, and how the model answers in them."""
    names = {"context", "max_answer_tokens", "thinking", "chat_template"}
    return eval_settings(settings) | settings.model_dump(include=names)


def earlier_scores(run: Path, settings: Settings, member: str | None) -> set[float]:
    """Return the scores in validation, and in the stages that train on the run's own game."""
    names = ["validation", *(f"train_{stage.name}" for stage in settings.stages if not stage.game)]
    games = (game for name in names for game in read_lines(run / f"episodes/{name}.jsonl"))
    return {game["score"] for game in games if not member or game.get("game") == member}
