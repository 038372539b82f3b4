"""Runs one call of the survey, by passing doctor's runner the parts that there is time for."""

import signal
import tempfile
import time
import traceback
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from playtune.config.settings import Settings
from playtune.diagnostics.doctor.process import OUT_OF_TIME, Clock
from playtune.diagnostics.doctor.results import SHOWN_LOG_LINES, Check
from playtune.diagnostics.doctor.runner import Results, SelfTest
from playtune.diagnostics.survey.plan import CALLS, PARTS, Part, seconds_for
from playtune.diagnostics.survey.record import NOT_REACHED, Record
from playtune.utils.terminal import show

# This result is stored before a check begins, so that a check that crashes the machine is not
# retried.
_KILLED = Check(False, "the call was killed, or its machine stopped, while this check ran")
_CUT_SHORT = "it had not ended when the time for it ran out"
_NO_TIME = Check(None, "no time was left for it")
_CTRL_C = 128 + signal.SIGINT


class Call:
    def __init__(self, record: Record, settings: Settings, folder: Path, seconds: float) -> None:
        self._record, self._settings, self._folder = record, settings, folder
        self._model = settings.model
        self._length, self._began = seconds, time.monotonic()
        # An interrupted call leads to an extra one, which gets only the time that is left over.
        self._end = self._began + min(seconds, CALLS * seconds - record.seconds)
        self._entry: dict[str, Any] = {"seconds": 0, "checks": []}

    def run(self, machine: Mapping[str, Any]) -> None:
        record = self._record
        self._entry |= machine
        record.calls.append(self._entry)
        try:
            record.done = self._run_parts()
        finally:
            self._save()

    def _run_parts(self) -> bool:
        """Run the parts that fit in this call, and return whether the survey is done."""
        ended = self._record.parts_ended
        waiting = [part for part in PARTS if part.name not in ended and self._unanswered(part)]
        due = waiting[0].call if waiting else CALLS
        while waiting:
            seconds = seconds_for(waiting, due, self._left(), self._length)
            if seconds is None:
                return False
            part = waiting.pop(0)
            self._run_part(part, seconds)
            ended.append(part.name)
        for part in PARTS:  # Spend the rest of the last call on the checks that ran out of time.
            self._run_part(part, self._left())
        checks = self._record.checks
        checks |= {name: _NO_TIME for name, check in checks.items() if check == NOT_REACHED}
        return True

    def _unanswered(self, part: Part) -> list[str]:
        checks = self._record.checks
        return [
            name
            for name in part.checks
            if name in checks and checks[name].seen in (NOT_REACHED.seen, _CUT_SHORT)
        ]

    def _run_part(self, part: Part, seconds: float) -> None:
        checks, waiting = self._record.checks, self._unanswered(part)
        # A check that ran out of time is retried only if it can have more time than before.
        waiting = [name for name in waiting if seconds > checks[name].seconds]
        if not waiting:
            return
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        context = max(self._settings.context, part.shortest_context)
        settings = self._settings.model_copy(update={"model": self._model, "context": context})
        test = SelfTest(settings, folder, Clock(seconds, part.largest_share))
        with closing(test.run(waiting)) as results:
            for name in waiting:
                if not self._run_check(name, results):
                    break
        self._model = test.settings.model  # Later parts reuse the model that this one built.

    def _run_check(self, name: str, results: Results) -> bool:
        """Run one check and record its result. Return whether the rest of its part can run."""
        checks, began = self._record.checks, time.monotonic()
        earlier, checks[name] = checks[name], _KILLED
        self._entry["checks"].append(name)
        self._save()
        try:
            check = _result_of(name, results)
            goes_on = check.seen != _CUT_SHORT
        except KeyboardInterrupt as interruption:
            # Ctrl-C is not a failure of the check.
            if getattr(interruption, "exit_status", _CTRL_C) == _CTRL_C:
                checks[name] = earlier
            raise
        except Exception as error:  # This process can fail too, for example on a run's files.
            check, goes_on = Check(False, repr(error), log=traceback.format_exc()), False
        check = replace(check, seconds=time.monotonic() - began)
        show(check.line(name, SHOWN_LOG_LINES))
        # If a retry also ran out of time, keep the first result. The retry may not even have loaded
        # its model.
        checks[name] = earlier if check.seen == earlier.seen else check
        return goes_on

    def _left(self) -> float:
        return self._end - time.monotonic()

    def _save(self) -> None:
        self._entry["seconds"] = time.monotonic() - self._began
        self._record.save()


def _result_of(name: str, results: Results) -> Check:
    """Return the result of the named check.

    Doctor first yields the results of its prerequisites, such as loading the model. If one of them
    failed, the check fails too.
    """
    while True:
        reported, check = next(results)
        if check.seen == OUT_OF_TIME.seen:
            return replace(check, seen=_CUT_SHORT)
        if reported == name:
            return check
        if check.passed is False:
            return replace(check, seen=f"it needs `{reported}`, which failed: {check.seen}")
