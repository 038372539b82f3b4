"""Saves checkpoints atomically, and verifies their hashes before loading them."""

import itertools
import json
import pickle
import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from playtune.config.settings import Settings, seat_name
from playtune.games import plugins
from playtune.games.types import MOST_SEATS
from playtune.models.backends.base import Backend
from playtune.models.weights import Seats, Weights
from playtune.storage.directory import (
    MANIFEST,
    REST,
    RunDirectory,
    StageStep,
    checkpoint_folders,
    hashed,
    is_whole,
)
from playtune.storage.documents import read_stored
from playtune.storage.migrate import FORMAT, migrate_state
from playtune.utils.errors import UnusableCheckpoint, first_line, is_out_of_memory
from playtune.utils.exits import Interrupts
from playtune.utils.stopwatch import Stopwatch


@dataclass(frozen=True)
class State:
    """Everything that a run needs to resume.

    It holds no state of random generators, because their seeds are derived from the step.
    """

    weights: Weights
    model_revision: str | None = None
    """The revision of a model from a hub, where the model may be updated."""
    steps: int = 0
    stage: int = 0
    stage_step: int = 0
    unrecorded: dict[str, float] | None = None
    """The last step's scalars, kept until that step has been validated and logged."""
    trainer: dict[str, Any] | None = None
    last_trainer: dict[str, Any] | None = None
    """The trainer state of the last stage after it has ended, in case it is given more steps."""
    extended_from: StageStep | None = None
    """Where the stage ended before it was given more steps. It must not get worse than that."""
    snapshots: dict[str, Weights] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    """The results so far, as they will appear in summary.json."""
    warnings: list[dict[str, str | None]] = field(default_factory=list)
    watchdog: dict[str, dict[str, Any]] = field(default_factory=dict)
    log_sizes: dict[str, int] = field(default_factory=dict)

    @property
    def start(self) -> Weights:
        return self.snapshots.get("start", self.weights)

    def steps_left(self, settings: Settings) -> int:
        return sum(stage.steps for stage in settings.stages[self.stage :]) - self.stage_step

    def seats(self, prefix: str = "") -> Seats:
        """Return the adapters of seats other than 0: the current ones, or the best with `best/`."""
        adapters = (self.snapshots.get(prefix + seat_name(seat)) for seat in itertools.count(1))
        return {
            seat: weights
            for seat, weights in enumerate(itertools.takewhile(bool, adapters), 1)
            if weights
        }

    def chosen(self, settings: Settings) -> tuple[str, Weights, Seats]:
        """Return the adapter to evaluate and export: its name, its weights and other seats'."""
        if settings.final_adapter == "best" and "best" in self.snapshots:
            return "best", self.snapshots["best"], self.seats("best/")
        return "last", self.weights, self.seats()


def with_seats(snapshots: dict[str, Weights], seats: Seats, prefix: str = "") -> dict[str, Weights]:
    """Return the snapshots with `seats` in place of any earlier seat adapters."""
    names = {prefix + seat_name(seat) for seat in range(1, MOST_SEATS)}
    kept = {name: weights for name, weights in snapshots.items() if name not in names}
    return kept | {prefix + seat_name(seat): weights for seat, weights in seats.items()}


def read_seats(backend: Backend, adapter: Path) -> Seats:
    folders = {seat: adapter / seat_name(seat) for seat in range(1, MOST_SEATS)}
    return {
        seat: backend.read_adapter(str(folder))
        for seat, folder in folders.items()
        if folder.is_dir()
    }


def save_adapter(
    backend: Backend, directory: RunDirectory, name: str, weights: Weights, seats: Seats
) -> None:
    with directory.replacing(f"adapters/{name}") as draft:
        _write_adapters(backend, draft, weights, seats)


def _write_adapters(backend: Backend, folder: Path, weights: Weights, seats: Seats) -> None:
    backend.save_adapter(folder, weights)
    for seat, seat_weights in seats.items():
        backend.save_adapter(folder / seat_name(seat), seat_weights)


def save_checkpoint(state: State, backend: Backend, directory: RunDirectory) -> None:
    """Write a checkpoint. Its folder is also a PEFT adapter, so `--adapter` accepts it."""
    earlier = checkpoint_folders(directory.path)
    number = int(earlier[-1].name.partition("-")[0]) + 1 if earlier else 0
    directory.flush_logs()
    with directory.replacing(f"checkpoints/{number:04}-step{state.steps}") as draft:
        _write_adapters(backend, draft, state.weights, state.seats())
        with (draft / REST).open("wb") as file:
            torch.save({key: value for key, value in vars(state).items() if key != "weights"}, file)
        hashes = {name: plugins.fingerprint(draft / name) for name in hashed(draft)}
        manifest = {"format": FORMAT, "step": state.steps, "sha256": hashes}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2))


def load_checkpoint(directory: RunDirectory) -> State | None:
    """Load the newest intact checkpoint. Return None if the run never saved one."""
    folders = checkpoint_folders(directory.path)
    intact = next((folder for folder in reversed(folders) if is_whole(folder)), None)
    if intact is None:
        if folders or (directory.path / "metrics.jsonl").exists():
            raise UnusableCheckpoint(
                f"{directory.path} has no intact checkpoint: all are damaged or were deleted. "
                "Restore one, or start another run from one of its adapters with --adapter."
            )
        return None
    for damaged in folders[folders.index(intact) + 1 :]:
        directory.say(f"{damaged} is damaged, and is set aside.")
        aside = damaged.with_name(f"damaged-{damaged.name}")
        shutil.rmtree(aside, ignore_errors=True)
        damaged.rename(aside)
    manifest = read_stored(intact, MANIFEST, FORMAT) or {}
    try:
        stored = torch.load(intact / REST, map_location="cpu", weights_only=True)
        rest = migrate_state(stored, manifest["format"])
        # The tensors map a file that will be deleted later, so they are cloned.
        mapped = load_file(intact / hashed(intact)[0])
        return State(weights={name: tensor.clone() for name, tensor in mapped.items()}, **rest)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # PyTorch's message is replaced, because it advises loading the file in a way that runs
        # code.
        is_foreign = isinstance(error, pickle.UnpicklingError)
        cause = f"{REST} holds more than tensors and numbers" if is_foreign else first_line(error)
        raise _unusable(intact, cause or repr(error)) from error


def require_fit(state: State, backend: Backend, directory: RunDirectory) -> None:
    for name, live in backend.live.items():
        if name not in state.weights or state.weights[name].shape != live.shape:
            raise _unusable(
                checkpoint_folders(directory.path)[-1], f"{name} does not fit the model"
            )


def _unusable(folder: Path, cause: str) -> UnusableCheckpoint:
    is_alone = len(checkpoint_folders(folder.parents[1])) == 1
    earlier = (
        "Restore it"
        if is_alone
        else "Move it out of the run to resume from the previous checkpoint"
    )
    return UnusableCheckpoint(
        f"{folder} cannot be loaded ({cause:.200}). {earlier}, or start another run from one of "
        "the run's adapters with --adapter DIR --skip-sft."
    )


class CheckpointManager:
    def __init__(
        self,
        state: State,
        is_stored: bool,
        settings: Settings,
        backend: Backend,
        directory: RunDirectory,
        interrupts: Interrupts,
        stopwatch: Stopwatch,
    ) -> None:
        self._backend, self._directory, self._interrupts = backend, directory, interrupts
        self._settings, self._stopwatch = settings, stopwatch
        self.state = state
        self._saved, self._saved_at = state if is_stored else None, time.monotonic()
        self._is_updating = False

    def begin_update(self) -> None:
        """Delay interrupts and block saving until the next commit.

        The state shares the optimizer's tensors, so it is inconsistent during an update.
        """
        self._interrupts.hold()
        self._is_updating = True

    def commit(self, **changes: Any) -> None:
        self.state = replace(self.state, log_sizes=self._directory.log_sizes(), **changes)
        self._is_updating = False
        self._interrupts.release()

    def save_if_due(self) -> None:
        settings, since = self._settings, time.monotonic() - self._saved_at
        by_steps = settings.checkpoint_every and self.state.steps % settings.checkpoint_every == 0
        if by_steps or 0 < 60 * settings.checkpoint_minutes < since:
            self.save()

    def save(self) -> None:
        self._interrupts.hold()
        self._save()
        self._interrupts.release()

    def save_and_leave(self) -> None:
        """Save a last checkpoint. Only report a failure, so as not to hide why the run ends."""
        self._interrupts.hold()
        try:
            self._save()
        except Exception as error:
            self._directory.say_if_possible(f"No new checkpoint could be saved: {error}")

    def _save(self) -> None:
        if self.state is not self._saved and not self._is_updating:
            with self._stopwatch.part("checkpoints"):
                save_checkpoint(self.state, self._backend, self._directory)
                self._directory.prune_checkpoints(self._settings.keep_checkpoints)
            self._saved, self._saved_at = self.state, time.monotonic()
