"""Resolves the target of `eval`, `compare` and `ask`: a run, an adapter or a plain model."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from playtune.config.adapters import is_missing_folder
from playtune.config.recipe import Recipe
from playtune.config.resolve import resolve
from playtune.config.settings import SFT, Settings
from playtune.evaluation.stored import BASE
from playtune.games import plugins
from playtune.pipeline.models import OWN_MODELS, own_model
from playtune.storage.directory import checkpoint_folders, is_run, run_of
from playtune.storage.documents import read_summary, require_config
from playtune.storage.resume import Flags
from playtune.utils.errors import ConfigError
from playtune.utils.served import is_served, served_model

_PLAYING = {
    "game",
    "context",
    "max_answer_tokens",
    "thinking",
    "code_timeout",
    "final_games",
    "eval_temperature",
    "frozen",
    "group_rows",
}
_MACHINE = {"backend", "sampler", "token_budget", "load_in_4bit", "cpu_precision"}


@dataclass(frozen=True)
class EvalTarget:
    name: str
    weights: Flags
    """The target's model and adapter, as settings."""
    run: Path | None = None
    """The run directory that is the target or contains it."""
    start: str | None = None
    is_whole_run: bool = False
    loaded: str | None = None


def find_target(name: str) -> EvalTarget:
    if is_served(name):
        served_model(name)
        return EvalTarget(name, [("model", name)])
    path = Path(name).expanduser()
    if "#" in name and not path.exists():
        raise ConfigError(f"A served model's URL starts with http:// or https://, unlike {name}.")
    if not name or is_missing_folder(name):
        raise ConfigError(f"There is no run, adapter or model at {name!r}. Pass its folder.")
    if is_run(path):
        return _of_run(name, path)
    if path.is_dir() and not any(path.glob("*config.json")):
        inside = (
            f" It holds {summary.parent}."
            if (summary := next(path.glob("*/*/summary.json"), None))
            else ""
        )
        raise ConfigError(f"{name} is not a run, an adapter or a model.{inside}")
    if not path.is_dir():
        return EvalTarget(name, [("model", name)])
    run = run_of(name)
    is_trained_model = not (path / "adapter_config.json").is_file() and path.name not in OWN_MODELS
    start = _starting_model(run) if run and is_trained_model else None
    return EvalTarget(name, _weights(path, run), run, start)


def warm_start_of(adapter: Path) -> Path:
    """Return the SFT adapter that `adapter` descends from, following the runs that trained it.

    A stage that is run alone then has the same KL reference as in the whole recipe. If no SFT
    adapter is found, return the earliest adapter that could be reached.
    """
    followed = {adapter.resolve()}
    with suppress(ConfigError):
        while (run := run_of(str(adapter))) and adapter.name not in _warm_starts(run):
            start = _of_run(str(run), run).start
            if not start or not Path(start).is_dir() or Path(start).resolve() in followed:
                break
            followed.add((adapter := Path(start)).resolve())
    return adapter


def _warm_starts(run: Path) -> list[str]:
    return [stage.name for stage in stored_settings(run).stages if isinstance(stage, SFT)]


def _starting_model(run: Path) -> str:
    return str(own_model(run) or stored_settings(run).model)


def _of_run(name: str, run: Path) -> EvalTarget:
    settings, summary = stored_settings(run), read_summary(run)
    saved = {stage.name: run / "adapters" / stage.name for stage in settings.stages}
    trained = [result for result in summary.get("stages", ()) if result["steps"]]
    lost = {
        result["name"]: result["rolled_back_to"] for result in trained if result["rolled_back_to"]
    }
    ends_lost = summary.get("status") == "finished" and trained and trained[-1]["name"] in lost
    if (settings.final_adapter == "best" or ends_lost) and (run / "adapters/best").is_dir():
        folders = [run / "adapters/best"]
    elif summary.get("status") == "finished":
        folders = [folder for folder in saved.values() if folder.is_dir()] or checkpoint_folders(
            run
        )
    else:
        folders = checkpoint_folders(run)
    if not folders:
        raise ConfigError(f"{run} has no adapter: it stopped before its first step.")
    start = settings.adapter if settings.has_lora else _starting_model(run)
    for stage in settings.stages if any(other.kind != "sft" for other in settings.stages) else ():
        if not isinstance(stage, SFT):
            break
        if saved[stage.name].is_dir() and stage.name not in lost:
            start = str(saved[stage.name])
        elif lost.get(stage.name) == BASE:
            start = None
    return EvalTarget(
        name, _weights(folders[-1], run), run, start, is_whole_run=True, loaded=settings.adapter
    )


def _weights(folder: Path, run: Path | None) -> Flags:
    if not (folder / "adapter_config.json").is_file():
        return [("model", str(folder))]
    # The adapter records the full path of a model that the run built, but the run may have moved.
    model = own_model(run) if run else None
    return [("adapter", str(folder)), *([("model", str(model))] if model else [])]


def stored_settings(run: Path) -> Settings:
    """Return a run's settings, with relative paths resolved so that any working directory works."""
    config = require_config(run)
    stored, known = config["settings"], list(map(Path, config["fingerprints"]))

    def located(value: Any) -> Any:
        # A reward's path may be followed by a function or a weight.
        if isinstance(value, str) and ".py:" in value:
            stem, _, rest = value.partition(".py:")
            return f"{located(f'{stem}.py')}:{rest}"
        is_lost = isinstance(value, str) and value and not Path(value).exists()
        places = (path for path in known if is_lost and str(path).endswith(f"/{Path(value)}"))
        return next((str(path) for path in places if path.exists()), value)

    paths = {key: located(stored[key]) for key in ("model", "adapter", "frozen")}
    paths["game"] = {name: located(value) for name, value in stored["game"].items()}
    if stored["game_file"] not in plugins.bundled("game"):
        paths["game_file"] = located(stored["game_file"])
    settings = Settings(**stored | paths)
    rewards = [replace(spec, source=located(spec.source)) for spec in settings.scoring_rewards]
    if rewards != settings.scoring_rewards:
        return settings.model_copy(update={"score_rewards": rewards})
    return settings


def settings_to_play(
    target: EvalTarget, like: Settings, profile: str, flags: Flags = ()
) -> Settings:
    """Return the settings that evaluate the target on the games of `like`, without training."""
    kept = like.model_dump(include=_PLAYING | (_MACHINE if profile == like.profile else set()))
    if "eval_temperature" not in like.model_fields_set:  # The game may choose it.
        del kept["eval_temperature"]
    game = [(f"game.{name}", value) for name, value in kept.pop("game").items()]
    kept["score_rewards"] = like.scoring_rewards
    everything = [*kept.items(), *game, ("export", False), *target.weights, *flags]
    return resolve(Recipe(game=like.game_file, stages=[]), "eval", profile, everything)
