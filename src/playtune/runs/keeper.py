"""Holds the last state from which a run can go on exactly, and decides when to store it."""

import time
from dataclasses import replace
from typing import Any

from playtune.backends.base import Backend
from playtune.runs.checkpoints import State, save_checkpoint
from playtune.runs.directory import RunDirectory
from playtune.runs.interrupts import Interrupts
from playtune.stopwatch import Stopwatch


class Keeper:
    def __init__(
        self,
        state: State,
        is_stored: bool,
        backend: Backend,
        directory: RunDirectory,
        interrupts: Interrupts,
        stopwatch: Stopwatch,
    ) -> None:
        self._backend, self._directory, self._interrupts = backend, directory, interrupts
        self._stopwatch = stopwatch
        self.state = state
        self._saved, self._saved_at = state if is_stored else None, time.monotonic()
        self._is_updating = False

    def begin_update(self) -> None:
        """The state shares the optimizer's tensors, so it is torn from here to the next commit."""
        self._interrupts.hold()
        self._is_updating = True

    def commit(self, **changes: Any) -> None:
        self.state = replace(self.state, log_sizes=self._directory.log_sizes(), **changes)
        self._is_updating = False
        self._interrupts.release()

    def save_if_due(self) -> None:
        settings, since = self._backend.settings, time.monotonic() - self._saved_at
        by_steps = settings.checkpoint_every and self.state.steps % settings.checkpoint_every == 0
        if by_steps or 0 < 60 * settings.checkpoint_minutes < since:
            self.save()

    def save(self) -> None:
        self._interrupts.hold()
        self._save()
        self._interrupts.release()

    def save_and_leave(self) -> None:
        """A failure here must not hide why the run is ending."""
        self._interrupts.hold()
        try:
            self._save()
        except Exception as error:
            self._directory.say_if_possible(f"No new checkpoint could be saved: {error}")

    def _save(self) -> None:
        if self.state is not self._saved and not self._is_updating:
            with self._stopwatch.part("checkpoints"):
                save_checkpoint(self.state, self._backend, self._directory)
            self._saved, self._saved_at = self.state, time.monotonic()
