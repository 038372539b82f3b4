"""A run from start to finish: claim a directory, check, load, train, and say how it ended."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from playtune.backends import import_stack
from playtune.checks.findings import Findings
from playtune.config.adapters import adapter_warning
from playtune.config.settings import SECOND
from playtune.errors import Interrupted, PlaytuneError
from playtune.report.page import write_report
from playtune.runs.directory import RunDirectory, checkpoint_folders, package_versions
from playtune.runs.exhaustion import explained
from playtune.runs.forking import fork
from playtune.runs.interrupts import Interrupts
from playtune.runs.models import forget_models, with_model_in_place
from playtune.runs.order import Order
from playtune.runs.plan import Plan, make_plan
from playtune.runs.progress import duration
from playtune.runs.resume import begun_run, check_unchanged, is_finished
from playtune.runs.terminal import show
from playtune.training.trackers import tracking

if TYPE_CHECKING:
    from playtune.runs.keeper import Keeper
    from playtune.runs.run import Run


def launch(order: Order) -> None:
    began, plan = time.monotonic(), make_plan(order.settings)
    fingerprints = plan.fingerprints()
    if order.trunk and order.out and not order.out.exists():
        fork(order, fingerprints)
    changes = []
    if order.resume and order.out and (config := begun_run(order.out)):
        changes = check_unchanged(config, order.settings, fingerprints)
        changes += [
            f"{package} was {config['versions'].get(package)} and is now {version}"
            for package, version in package_versions().items()
            if version != config["versions"].get(package)
        ]
        if is_finished(order.out):
            show(f"The run in {order.out} has finished already. Nothing was changed.")
            return
    attempt = _Attempt(plan, RunDirectory.claim(order.out, order.settings.recipe, order.resume))
    with attempt.directory, attempt.interrupts.installed(), attempt.summarised(began):
        attempt.directory.write_config(order.settings, order.flags, fingerprints)
        attempt.introduce(f"in {attempt.directory.path}", order.why_profile)
        for change in changes:
            attempt.directory.say(f"Changed: {change}")
        with tracking(order.settings, attempt.directory.path):
            attempt.prepare(order).run(order.stop_after)


def check(order: Order) -> None:
    """The preflight alone. It leaves nothing behind."""
    plan = make_plan(order.settings)
    with RunDirectory.temporary(order.out) as directory:
        attempt = _Attempt(plan, directory)
        with attempt.interrupts.installed():
            attempt.introduce("preflight only", order.why_profile)
            attempt.prepare(order).sample_first_groups()
    count = len(attempt.findings.warnings)
    show(f"\nReady to run{f', with {count} warning' + 's' * (count > 1) if count else ''}.")


class _Attempt:
    """One process's part of a run."""

    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        self.plan, self.directory = plan, directory
        self.interrupts = Interrupts()
        self.findings = Findings(plan.settings.checks, directory.say)
        self._results: dict[str, Any] = {}
        self._keeper: Keeper | None = None

    def introduce(self, where: str, why_profile: str) -> None:
        settings, say = self.plan.settings, self.directory.say
        say(f"playtune {settings.recipe}, seed {settings.seed}, {where}")
        say(f"Profile: {settings.profile} ({why_profile})")
        how = f"LoRA rank {settings.lora_rank}" if settings.has_lora else "trained in full"
        say(f"Model: {settings.model}" + (f", {how}" if settings.stages else ""))
        for remark in self.plan.game.remarks():
            say(remark)
        if settings.adapter:
            say(
                f"Starting from the adapter {settings.adapter}"
                if settings.stages
                else f"Adapter: {settings.adapter}"
            )
            if warning := adapter_warning(settings):
                say(warning)

    def prepare(self, order: Order) -> "Run":
        directory, timed = self.directory, self.findings.stopwatch.part
        import_stack(self.plan.settings, directory.scratch)
        from playtune.checks.preflight import Preflight
        from playtune.distilling.teachers import load_student_and_teachers
        from playtune.runs.checkpoints import State, load_checkpoint
        from playtune.runs.keeper import Keeper
        from playtune.runs.run import Run

        if stored := load_checkpoint(directory) if order.resume else None:
            directory.say(f"Resuming after step {stored.steps}")
            self._results, self.findings.warnings = stored.results, list(stored.warnings)
        elif order.resume:
            directory.say("There is no checkpoint yet, so the run starts from its beginning.")
            forget_models(self.plan, directory)
        settings = with_model_in_place(self.plan, directory)
        settings = settings.model_copy(update={"max_num_seqs": self.plan.max_num_seqs()})
        directory.say("\nPreflight")
        preflight = Preflight(self.plan, settings, directory, self.findings)
        with timed("preflight"):
            preflight.without_weights()
        backend, teachers = load_student_and_teachers(settings, directory.scratch)
        backend.say = directory.say
        directory.say(f"  Backend: {backend.description}")
        with timed("preflight"):
            preflight.with_weights(backend, teachers)
        directory.rewind(stored.log_sizes if stored else {})
        if stored and stored.model_revision != preflight.model_revision:
            directory.say(f"Warning: {settings.model} has been updated since the run began.")
        state = stored or State(backend.snapshot(), model_revision=preflight.model_revision)
        if not stored and settings.adapter and (second := Path(settings.adapter, SECOND)).is_dir():
            state.snapshots[SECOND] = backend.read_adapter(str(second))
        if not settings.stages:
            start = backend.read_adapter(order.start) if order.start else backend.base_weights
            state.snapshots["start"] = start
        self._keeper = Keeper(
            state, bool(stored), backend, directory, self.interrupts, self.findings.stopwatch
        )
        return Run(self.plan, backend, teachers, directory, self._keeper, preflight, self.findings)

    @contextmanager
    def summarised(self, began: float) -> Iterator[None]:
        """However it ends, there is a checkpoint if one can be had, and a summary."""
        try:
            yield
            self.interrupts.hold()
            self.directory.prune_checkpoints(keep=1)
            self._write_summary(began, reason=None)
        except BaseException as raised:
            self.interrupts.hold()
            # A library may have turned the signal into an error of its own.
            error = self.interrupts.received or explained(raised)
            self._leave(began, error, raised)
            raise error from (None if error is not raised else raised.__cause__)
        for each in self.findings.warnings:
            first_line = str(each["message"]).partition("\n")[0]
            self.directory.say(f"Warned in {each['stage'] or 'the run'}: {first_line}")
        seconds = duration(time.monotonic() - began)
        self.directory.say(f"Finished in {seconds}. See {self.directory.path}/report.html")

    def _leave(self, began: float, error: BaseException, raised: BaseException) -> None:
        is_ours = isinstance(error, PlaytuneError | Interrupted)
        if is_ours:
            traceback.clear_frames(raised.__traceback__)  # they hold a failed step's memory
        if self._keeper:
            self._keeper.save_and_leave()
        reason = str(error) if is_ours else repr(error)
        with suppress(OSError):
            self._write_summary(began, reason)
            self.directory.log(f"Stopped: {reason}")
        if folders := checkpoint_folders(self.directory.path):
            error.add_note(
                f"The last checkpoint is {folders[-1]}. To go on from it, pass "
                f"--resume --out {self.directory.quoted}\n"
                "To train on from it with other settings or code, pass it to --adapter."
            )

    def _write_summary(self, began: float, reason: str | None) -> None:
        self.directory.clear_scratch()  # first, since it may be all the room there is
        spent = self.findings.stopwatch.lap()
        summary = {
            "status": "finished" if reason is None else "stopped",
            "reason": reason,
            "verdict": "no_evidence",
            "final": None,
            **(self._keeper.state.results if self._keeper else self._results),
            "warnings": self.findings.warnings,
            "seconds": time.monotonic() - began,
            "check_seconds": {name: each for name, each in spent.items() if name != "other"},
        }
        self.directory.write("summary.json", summary)
        try:
            write_report(self.directory.path)
        except Exception as error:  # it must not hide how the run ended
            self.directory.say_if_possible(f"Warning: there is no report ({error!r}).")
