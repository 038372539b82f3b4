"""One process's attempt at a run: it checks, loads and prepares the run, and records its end."""

import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from playtune.checks.findings import Findings
from playtune.config.adapters import adapter_warning
from playtune.diagnosis.causes import as_entries, diagnose
from playtune.diagnosis.evidence import read_evidence
from playtune.evaluation.table import describe_diagnosis
from playtune.models.backends import import_stack
from playtune.models.backends.served import ServedBackend
from playtune.pipeline.models import forget_models, with_model_in_place
from playtune.pipeline.request import RunRequest
from playtune.plan import Plan
from playtune.report.page import write_report
from playtune.storage.directory import RunDirectory, checkpoint_folders
from playtune.storage.documents import has_result
from playtune.storage.endings import exports_of, keep_ending
from playtune.storage.resume import reopened
from playtune.utils.errors import (
    Interrupted,
    PlaytuneError,
    TrainingStopped,
    UnusableCheckpoint,
    explained,
)
from playtune.utils.exits import Interrupts
from playtune.utils.secrets import without_secrets
from playtune.utils.terminal import duration

if TYPE_CHECKING:
    from playtune.models.backends.base import Backend
    from playtune.pipeline.run import Run
    from playtune.storage.checkpoints import CheckpointManager, State


class Attempt:
    def __init__(
        self,
        request: RunRequest,
        plan: Plan,
        directory: RunDirectory,
        fingerprints: Mapping[str, str],
    ) -> None:
        self.request, self.plan, self.directory = request, plan, directory
        self._fingerprints, self._had_result = fingerprints, has_result(directory.path)
        self.interrupts = Interrupts()
        self.findings = Findings(plan.settings.checks, directory.say)
        self._results: dict[str, Any] = {}
        self._checkpoints: CheckpointManager | None = None

    def store_request(self) -> None:
        # Remove the summary first. Otherwise a run that was given more steps would look finished.
        self.directory.forget_summary()
        self.directory.write_config(self.plan.settings, self.request.flags, self._fingerprints)

    def introduce(self, where: str, remarks: Sequence[str] = ()) -> None:
        settings, say = self.plan.settings, self.directory.say
        say(f"playtune {settings.recipe}, seed {settings.seed}, {where}")
        say(f"Profile: {settings.profile} ({self.request.why_profile})")
        how = f"LoRA rank {settings.lora_rank}" if settings.has_lora else "trained in full"
        say(f"Model: {settings.model}" + (f", {how}" if settings.stages else ""))
        for remark in (*self.plan.game.remarks(), *self.plan.remarks):
            say(remark)
        if settings.adapter:
            say(
                f"Starting from the adapter {settings.adapter}"
                if settings.stages
                else f"Adapter: {settings.adapter}"
            )
            if warning := adapter_warning(settings):
                say(warning)
        for remark in remarks:
            say(remark)

    def prepare(self, shows_a_trace: bool = False) -> "Run":
        request, directory, timed = self.request, self.directory, self.findings.stopwatch.part
        import_stack(self.plan.settings, directory.scratch)
        from playtune.checks.preflight import Preflight
        from playtune.distillation.teachers import load_starting_model, load_student_and_teachers
        from playtune.pipeline.first_state import first_state
        from playtune.pipeline.run import Run

        stored = self._stored_state() if request.resume else None
        settings = with_model_in_place(self.plan, directory)
        settings = settings.model_copy(update={"max_num_seqs": self.plan.max_num_seqs()})
        directory.say("\nPreflight")
        preflight = Preflight(self.plan, settings, directory, self.findings)
        with timed("preflight"):
            preflight.without_weights(shows_a_trace, is_resumed=bool(stored))
        starting_model = load_starting_model(settings, request.start, directory.scratch)
        backend, teachers = load_student_and_teachers(settings, directory.scratch)
        backend.say = directory.say
        directory.say(f"  Backend: {backend.description}")
        with timed("preflight"):
            preflight.with_weights(backend, teachers)
        if stored:
            checkpoints = self._resume(stored, backend, preflight.model_revision)
        else:
            state = first_state(request, backend, directory, preflight.model_revision)
            checkpoints = self._manage_checkpoints(state, backend, is_stored=False)
        return Run(
            self.plan,
            backend,
            teachers,
            directory,
            checkpoints,
            preflight,
            self.findings,
            starting_model,
        )

    def evaluate_served(self) -> None:
        """Play the final games with a served model. No weights are loaded, so none are checked."""
        from playtune.pipeline.final_eval import Earlier, FinalEvaluation

        backend, directory = ServedBackend(self.plan.settings), self.directory
        evaluation = FinalEvaluation(backend, self.plan, {}, Earlier(), directory, self.findings)
        self._results = evaluation.run()
        if refusals := backend.model.refusals:
            self.findings.warn(
                "outgrown",
                f"The server refused {len(refusals)} requests ({refusals[-1]}). Their matches were "
                "ended as if they had grown too long.",
            )

    def _stored_state(self) -> "State | None":
        from playtune.storage.checkpoints import load_checkpoint

        if stored := load_checkpoint(self.directory):
            self.directory.say(f"Resuming after step {stored.steps}")
            self._results, self.findings.warnings = stored.results, list(stored.warnings)
        else:
            self.directory.say("There is no checkpoint yet, so the run starts from its beginning.")
            forget_models(self.plan, self.directory)
        return stored

    def _resume(
        self, stored: "State", backend: "Backend", revision: str | None
    ) -> "CheckpointManager":
        """Resume from a checkpoint. First archive any results that further steps would replace."""
        from playtune.pipeline.first_state import with_given_adapter
        from playtune.storage.checkpoints import require_fit

        settings, directory = self.plan.settings, self.directory
        if stored.model_revision != revision:
            directory.say(f"Warning: {settings.model} has been updated since the run began.")
        require_fit(stored, backend, directory)
        state = reopened(stored, settings, directory.path)
        if state is not stored or (state.steps_left(settings) and exports_of(directory.path)):
            directory.say(f"  The run's earlier result is kept in {keep_ending(directory)}")
        undone = [warning for warning in stored.warnings if warning not in state.warnings]
        self.findings.warnings = [
            warning for warning in self.findings.warnings if warning not in undone
        ]
        # Delay interrupts, so that the stored settings, the checkpoint and the logs agree.
        self.interrupts.hold()
        self.store_request()
        state = with_given_adapter(state, self.request, backend)
        checkpoints = self._manage_checkpoints(state, backend, is_stored=state is stored)
        checkpoints.save()
        directory.rewind(state.log_sizes)
        return checkpoints

    def _manage_checkpoints(
        self, state: "State", backend: "Backend", is_stored: bool
    ) -> "CheckpointManager":
        from playtune.storage.checkpoints import CheckpointManager

        self._checkpoints = CheckpointManager(
            state,
            is_stored,
            self.plan.settings,
            backend,
            self.directory,
            self.interrupts,
            self.findings.stopwatch,
        )
        return self._checkpoints

    @contextmanager
    def summarised(self, began: float) -> Iterator[None]:
        """Write a summary however the block ends. After an error, also try to save a checkpoint."""
        try:
            yield
            self.interrupts.hold()
            self.directory.prune_checkpoints(keep=1)
            self._write_summary(began, reason=None)
        except BaseException as raised:
            self.interrupts.hold()
            # A library may have turned the signal into an error of its own.
            error = self.interrupts.received or explained(raised)
            self._record_stop(began, error, raised)
            raise error from (None if error is not raised else raised.__cause__)
        for warning in self.findings.warnings:
            first_line = str(warning["message"]).partition("\n")[0].rstrip(":")
            self.directory.say(f"Warned in {warning['stage'] or 'the run'}: {first_line}")
        seconds = duration(time.monotonic() - began)
        self.directory.say(f"Finished in {seconds}. See {self.directory.path}/report.html")

    def _record_stop(self, began: float, error: BaseException, raised: BaseException) -> None:
        is_expected = isinstance(error, PlaytuneError | Interrupted)
        if is_expected:
            # The frames hold the memory of the failed step.
            traceback.clear_frames(raised.__traceback__)
        if self._checkpoints:
            self._checkpoints.save_and_leave()
        reason = str(error) if is_expected else without_secrets(repr(error))
        diagnosis = self._diagnosis() if type(error) is TrainingStopped else {}
        is_untouched = self._had_result and (self.directory.path / "summary.json").exists()
        with suppress(OSError):
            if not is_untouched:
                self._write_summary(began, reason, diagnosis)
            self.directory.log(f"Stopped: {reason}")
            if sentences := diagnosis.get("diagnosis"):
                self.directory.log(describe_diagnosis(sentences))
                error.add_note(describe_diagnosis(sentences))
        folders = checkpoint_folders(self.directory.path)
        if is_untouched:
            error.add_note(f"The run in {self.directory.path} is left as it was.")
        elif folders and not isinstance(error, UnusableCheckpoint):
            error.add_note(
                f"The last checkpoint is {folders[-1]}. To continue from it, pass "
                f"--resume --out {self.directory.quoted}\n"
                "To train further with other settings or code, pass the checkpoint to --adapter, "
                "with --skip-sft."
            )

    def _diagnosis(self) -> dict[str, list[str]]:
        """Diagnose a stopped run from its stored games. The result may be empty."""
        with suppress(Exception):  # A failed diagnosis must not hide how the run ended.
            evidence = read_evidence(self.directory.path, self.plan)
            if evidence.games and not evidence.start:
                return as_entries(diagnose(evidence))
        return {}

    def _write_summary(
        self, began: float, reason: str | None, diagnosis: Mapping[str, Any] | None = None
    ) -> None:
        # Clear the scratch folder first, since the disk may have no other room for the summary.
        self.directory.clear_scratch()
        spent = self.findings.stopwatch.lap()
        results = self._checkpoints.state.results if self._checkpoints else self._results
        explanation = results.get("final") or diagnosis or {}
        summary = {
            "status": "finished" if reason is None else "stopped",
            "reason": reason,
            "verdict": "no_evidence",
            "final": None,
            **results,
            **{key: explanation.get(key, []) for key in ("causes", "diagnosis")},
            "warnings": self.findings.warnings,
            "seconds": time.monotonic() - began,
            "check_seconds": {name: seconds for name, seconds in spent.items() if name != "other"},
        }
        self.directory.write("summary.json", summary)
        try:
            write_report(self.directory.path)
        except Exception as error:  # A failed report must not hide how the run ended.
            self.directory.say_if_possible(f"Warning: the report could not be written ({error!r}).")
