"""What `eval`, `compare` and `ask` are pointed at: a run, an adapter or a plain model."""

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
    """Its model and adapter, as settings."""
    run: Path | None = None
    """The run that it is, or is part of."""
    start: str | None = None
    is_whole_run: bool = False
    loaded: str | None = None


def find_target(name: str) -> EvalTarget:
    path = Path(name).expanduser()
    if not name or is_missing_folder(name):
        raise ConfigError(f"There is no run, adapter or model at {name!r}. Pass its folder.")
    if is_run(path):
        return _of_run(name, path)
    if path.is_dir() and not any(path.glob("*config.json")):
        inside = (
            f" It holds {found.parent}."
            if (found := next(path.glob("*/*/summary.json"), None))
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
    """Through the runs that it comes from, so that a stage run alone repeats the curriculum's."""
    followed = {adapter.resolve()}
    with suppress(ConfigError):
        while (run := run_of(str(adapter))) and adapter.name not in _warm_starts(run):
            start = _of_run(str(run), run).start
            if not start or not Path(start).is_dir() or Path(start).resolve() in followed:
                break
            followed.add((adapter := Path(start)).resolve())
    return adapter


def _warm_starts(run: Path) -> list[str]:
    return [each.name for each in stored_settings(run).stages if isinstance(each, SFT)]


def _starting_model(run: Path) -> str:
    return str(own_model(run) or stored_settings(run).model)


def _of_run(name: str, run: Path) -> EvalTarget:
    settings, summary = stored_settings(run), read_summary(run)
    saved = {each.name: run / "adapters" / each.name for each in settings.stages}
    trained = [each for each in summary.get("stages", ()) if each["steps"]]
    lost = {each["name"]: each["rolled_back_to"] for each in trained if each["rolled_back_to"]}
    ends_lost = summary.get("status") == "finished" and trained and trained[-1]["name"] in lost
    if (settings.final_adapter == "best" or ends_lost) and (run / "adapters/best").is_dir():
        folders = [run / "adapters/best"]
    elif summary.get("status") == "finished":
        folders = [each for each in saved.values() if each.is_dir()] or checkpoint_folders(run)
    else:
        folders = checkpoint_folders(run)
    if not folders:
        raise ConfigError(f"{run} has no adapter: it stopped before its first step.")
    start = settings.adapter if settings.has_lora else _starting_model(run)
    for stage in settings.stages if any(e.kind != "sft" for e in settings.stages) else ():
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
    # The adapter names such a model by a full path, and the run may have been moved since.
    model = own_model(run) if run else None
    return [("adapter", str(folder)), *([("model", str(model))] if model else [])]


def stored_settings(run: Path) -> Settings:
    """A file that was named by a relative path is found from any directory."""
    config = require_config(run)
    stored, known = config["settings"], list(map(Path, config["fingerprints"]))

    def found(value: Any) -> Any:
        if isinstance(value, str) and ".py:" in value:  # with a function or a weight
            stem, _, rest = value.partition(".py:")
            return f"{found(f'{stem}.py')}:{rest}"
        is_lost = isinstance(value, str) and value and not Path(value).exists()
        places = (each for each in known if is_lost and str(each).endswith(f"/{Path(value)}"))
        return next((str(each) for each in places if each.exists()), value)

    paths = {key: found(stored[key]) for key in ("model", "adapter", "frozen")}
    paths["game"] = {name: found(value) for name, value in stored["game"].items()}
    if stored["game_file"] not in plugins.bundled("game"):
        paths["game_file"] = found(stored["game_file"])
    settings = Settings(**stored | paths)
    rewards = [replace(spec, source=found(spec.source)) for spec in settings.scoring_rewards]
    if rewards != settings.scoring_rewards:
        return settings.model_copy(update={"score_rewards": rewards})
    return settings


def settings_to_play(
    target: EvalTarget, like: Settings, profile: str, flags: Flags = ()
) -> Settings:
    """The target's weights, on the games of `like`, with no stages."""
    kept = like.model_dump(include=_PLAYING | (_MACHINE if profile == like.profile else set()))
    game = [(f"game.{name}", value) for name, value in kept.pop("game").items()]
    kept["score_rewards"] = like.scoring_rewards
    everything = [*kept.items(), *game, ("export", False), *target.weights, *flags]
    return resolve(Recipe(game=like.game_file, stages=[]), "eval", profile, everything)
