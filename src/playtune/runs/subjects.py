"""What `eval`, `compare` and `ask` are pointed at: a run, an adapter or a plain model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playtune import plugins
from playtune.config.adapters import is_missing_folder
from playtune.config.recipe import Recipe
from playtune.config.resolve import resolve
from playtune.config.settings import SFT, Settings
from playtune.errors import BadInput
from playtune.runs.directory import checkpoint_folders
from playtune.runs.models import OWN_MODELS
from playtune.runs.resume import Flags, read_stored, require_config

_PLAYING = {
    "game",
    "context",
    "max_answer_tokens",
    "code_timeout",
    "final_games",
    "eval_temperature",
}
_MACHINE = {"backend", "sampler", "token_budget", "load_in_4bit", "cpu_precision"}


@dataclass(frozen=True)
class Subject:
    name: str
    weights: Flags
    """Its model and adapter, as settings."""
    run: Path | None = None
    """The run that it is, or is part of."""
    start: str | None = None
    is_whole_run: bool = False


def find_subject(name: str) -> Subject:
    path = Path(name).expanduser()
    if not name or is_missing_folder(name):
        raise BadInput(f"There is no run, adapter or model at {name!r}. Pass its folder.")
    if _is_run(path):
        return _of_run(name, path)
    if path.is_dir() and not any(path.glob("*config.json")):
        inside = (
            f" It holds {found.parent}."
            if (found := next(path.glob("*/*/summary.json"), None))
            else ""
        )
        raise BadInput(f"{name} is not a run, an adapter or a model.{inside}")
    run = next(filter(_is_run, path.resolve().parents[:3]), None) if path.is_dir() else None
    return Subject(name, _weights(path, run) if path.is_dir() else [("model", name)], run)


def _is_run(path: Path) -> bool:
    return (path / "training.log").is_file() and (path / "config.json").is_file()


def _of_run(name: str, run: Path) -> Subject:
    settings, summary = stored_settings(run), read_stored(run, "summary.json") or {}
    saved = {each.name: run / "adapters" / each.name for each in settings.stages}
    if settings.final_adapter == "best" and (run / "adapters/best").is_dir():
        folders = [run / "adapters/best"]
    elif summary.get("status") == "finished":
        folders = [each for each in saved.values() if each.is_dir()] or checkpoint_folders(run)
    else:
        folders = checkpoint_folders(run)
    if not folders:
        raise BadInput(f"{run} has no adapter: it stopped before its first step.")
    start = settings.adapter
    for stage in settings.stages if any(e.kind != "sft" for e in settings.stages) else ():
        if not isinstance(stage, SFT):
            break
        start = str(saved[stage.name]) if saved[stage.name].is_dir() else start
    return Subject(name, _weights(folders[-1], run), run, start, is_whole_run=True)


def _weights(folder: Path, run: Path | None) -> Flags:
    if not (folder / "adapter_config.json").is_file():
        return [("model", str(folder))]
    # The adapter names such a model by a full path, and the run may have been moved since.
    own = [run / name for name in OWN_MODELS if run and (run / name).is_dir()]
    return [("adapter", str(folder)), *(("model", str(each)) for each in own[:1])]


def stored_settings(run: Path) -> Settings:
    """A file that was named by a relative path is found from any directory."""
    config = require_config(run)
    stored, known = config["settings"], list(map(Path, config["fingerprints"]))

    def found(value: Any) -> Any:
        is_lost = isinstance(value, str) and value and not Path(value).exists()
        places = (each for each in known if is_lost and str(each).endswith(f"/{Path(value)}"))
        return next((str(each) for each in places if each.exists()), value)

    paths = {key: found(stored[key]) for key in ("model", "adapter")}
    paths["game"] = {name: found(value) for name, value in stored["game"].items()}
    if stored["game_file"] not in plugins.bundled("game"):
        paths["game_file"] = found(stored["game_file"])
    return Settings(**stored | paths)


def settings_to_play(subject: Subject, like: Settings, profile: str, flags: Flags = ()) -> Settings:
    """The subject's weights, on the games of `like`, with no stages."""
    kept = like.model_dump(include=_PLAYING | (_MACHINE if profile == like.profile else set()))
    game = [(f"game.{name}", value) for name, value in kept.pop("game").items()]
    everything = [*kept.items(), *game, ("export", False), *subject.weights, *flags]
    return resolve(Recipe(game=like.game_file, stages=[]), "eval", profile, everything)
