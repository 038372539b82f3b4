"""Checkpoints: each appears whole or not at all, and is checked before it is trusted."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from playtune import plugins
from playtune.backends.base import Backend, Weights
from playtune.config.settings import SECOND, Settings
from playtune.errors import BadInput
from playtune.runs.directory import FORMAT, RunDirectory, checkpoint_folders

_REST, _MANIFEST = "state.pt", "checkpoint.json"


@dataclass(frozen=True)
class State:
    """All that a run needs to go on. Random numbers are not here: they derive from the step."""

    weights: Weights
    model_revision: str | None = None
    """Of a model from a hub, which may update it."""
    steps: int = 0
    stage: int = 0
    stage_step: int = 0
    unrecorded: dict[str, float] | None = None
    """The last step's scalars, until its validation is played and its line is written."""
    trainer: dict[str, Any] | None = None
    snapshots: dict[str, Weights] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    """Their part of summary.json."""
    warnings: list[dict[str, str | None]] = field(default_factory=list)
    watchdog: dict[str, dict[str, Any]] = field(default_factory=dict)
    log_sizes: dict[str, int] = field(default_factory=dict)

    @property
    def start(self) -> Weights:
        return self.snapshots.get("start", self.weights)

    def chosen(self, settings: Settings) -> tuple[str, Weights, Weights | None]:
        """Which adapter is evaluated and exported, its weights, and those of a second seat."""
        if settings.final_adapter == "best" and "best" in self.snapshots:
            return "best", self.snapshots["best"], self.snapshots.get(f"best/{SECOND}")
        return "last", self.weights, self.snapshots.get(SECOND)


def save_checkpoint(state: State, backend: Backend, directory: RunDirectory) -> None:
    """The folder is a PEFT adapter too, so `--adapter` takes it."""
    earlier = checkpoint_folders(directory.path)
    number = int(earlier[-1].name.partition("-")[0]) + 1 if earlier else 0
    directory.flush_logs()
    with directory.replacing(f"checkpoints/{number:04}-step{state.steps}") as draft:
        backend.save_adapter(draft, state.weights)
        if second := state.snapshots.get(SECOND):
            backend.save_adapter(draft / SECOND, second)
        with (draft / _REST).open("wb") as file:
            torch.save({key: value for key, value in vars(state).items() if key != "weights"}, file)
        hashes = {name: plugins.fingerprint(draft / name) for name in _hashed(draft)}
        manifest = {"format": FORMAT, "step": state.steps, "sha256": hashes}
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2))
    directory.prune_checkpoints(backend.settings.keep_checkpoints)


def load_checkpoint(directory: RunDirectory) -> State | None:
    """The newest whole one, or None if the run never reached its first."""
    folders = checkpoint_folders(directory.path)
    whole = next((folder for folder in reversed(folders) if _is_whole(folder)), None)
    if whole is None:
        if folders or (directory.path / "metrics.jsonl").exists():
            raise BadInput(
                f"{directory.path} has no whole checkpoint: they are damaged or were deleted. "
                "Restore one, or start another run from one of its adapters with --adapter."
            )
        return None
    for damaged in folders[folders.index(whole) + 1 :]:
        directory.say(f"{damaged} is damaged, and is set aside.")
        aside = damaged.with_name(f"damaged-{damaged.name}")
        shutil.rmtree(aside, ignore_errors=True)
        damaged.rename(aside)
    rest = torch.load(whole / _REST, map_location="cpu", weights_only=True)
    mapped = load_file(whole / _hashed(whole)[0])  # its file will be discarded
    return State(weights={name: each.clone() for name, each in mapped.items()}, **rest)


def _hashed(folder: Path) -> tuple[str, str]:
    """The weights, which are a whole model's in full training, and the rest."""
    is_adapter = (folder / "adapter_config.json").exists()
    return f"{'adapter_' * is_adapter}model.safetensors", _REST


def _is_whole(folder: Path) -> bool:
    try:
        hashes = json.loads((folder / _MANIFEST).read_text())["sha256"]
        return all(plugins.fingerprint(folder / name) == hashes[name] for name in _hashed(folder))
    except (OSError, ValueError, LookupError, TypeError):
        return False
