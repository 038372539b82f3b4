"""The run directory, as docs/run-directory.md describes it."""

import itertools
import json
import math
import subprocess
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from playtune import plugins
from playtune.config.settings import Settings
from playtune.errors import BadInput
from playtune.games.types import Episode
from playtune.runs.terminal import as_text, show

FORMAT = 1
_PACKAGES = ("torch", "transformers", "trl", "peft", "datasets", "accelerate")
_GPU_PACKAGES = ("unsloth", "unsloth_zoo", "vllm", "bitsandbytes")


class RunDirectory:
    def __init__(self, out: Path | None, recipe: str) -> None:
        """Claims `out`, or the next free runs/<recipe>_run<N>. Never one that holds anything."""
        try:
            self.path = _claim(out) if out else _claim_next(recipe)
        except OSError as error:
            raise BadInput(
                f"The run directory cannot be made at {error.filename}: {error.strerror}. "
                "Pass another with --out."
            ) from error

    @property
    def scratch(self) -> Path:
        """For what libraries would otherwise leave in the working directory."""
        return self.path.resolve() / "scratch"

    def say(self, text: str = "") -> None:
        show(text)
        self.log(text)

    def log(self, text: str) -> None:
        self._append("training.log", [as_text(text)])

    def write_config(self, settings: Settings, fingerprints: Mapping[str, str]) -> None:
        config = {
            "settings": settings.model_dump(),
            "versions": package_versions(),
            "git_commit": _git_commit(),
            "fingerprints": fingerprints,
        }
        self.write("config.json", config)

    def write(self, name: str, document: Mapping[str, Any]) -> None:
        draft = self.path / f"{name}.partial"
        draft.write_text(_json({"format": FORMAT, **document}, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.path / name)

    def add_metrics(self, step: int, stage: str, scalars: Mapping[str, float]) -> None:
        record = {"step": step, "time": time.time(), "stage": stage, "scalars": scalars}
        self._append("metrics.jsonl", [_json(record)])

    def add_episodes(self, name: str, episodes: Iterable[Episode], **labels: Any) -> None:
        records = (_json({**labels, **_without_ids(episode)}) for episode in episodes)
        self._append(f"episodes/{name}.jsonl", records)

    def _append(self, name: str, lines: Iterable[str]) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)


def package_versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {package: version(package) for package in ("playtune", *_PACKAGES, *_GPU_PACKAGES)}


def _claim(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    if any(path.iterdir()):
        raise BadInput(f"{path} is not empty, and a run is never overwritten. Pass another --out.")
    (path / "training.log").touch(exist_ok=False)  # fails for the later of two racing processes
    return path


def _claim_next(recipe: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", f"{recipe}_run{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return _claim(path)


def _git_commit() -> str | None:
    if not (plugins.ROOT / ".git").exists():
        return None
    command = ["git", "-C", str(plugins.ROOT), "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _without_ids(episode: Episode) -> dict[str, Any]:
    turns = [asdict(turn) for turn in episode.turns]
    for turn in turns:
        turn["prompt_tokens"] = len(turn.pop("prompt_ids"))
        turn["answer_tokens"] = len(turn.pop("answer_ids"))
        del turn["sampler_logprobs"]
    return vars(episode) | {"turns": turns}


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    """Strict JSON from whatever a game reports: NumPy values, odd keys, NaN (as null)."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else repr(value)
