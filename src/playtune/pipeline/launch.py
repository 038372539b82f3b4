"""Launches a run: compares the request with any stored run, claims a directory, and trains."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from playtune.models.backends.precision import with_precision
from playtune.pipeline.attempt import Attempt
from playtune.pipeline.request import RunRequest, fork, with_choices_of
from playtune.plan import make_plan
from playtune.storage.directory import RunDirectory, package_versions, require_checkpoint
from playtune.storage.documents import is_finished
from playtune.storage.resume import begun_run, check_unchanged, extendable_stages, has_more_steps
from playtune.training.trackers import tracking
from playtune.utils.errors import ConfigError
from playtune.utils.served import is_served
from playtune.utils.terminal import show

_RUN_LOCK = threading.Lock()


@contextmanager
def _one_run_at_a_time() -> Iterator[None]:
    """Refuse a second run in this process. Runs would share random generators and file locks."""
    if not _RUN_LOCK.acquire(blocking=False):
        raise ConfigError(
            "Another run is under way in this process, and two runs would disturb each other. "
            "Wait for it, or give each run a separate process, as `ablate` and run_live do."
        )
    try:
        yield
    finally:
        _RUN_LOCK.release()


@_one_run_at_a_time()
def launch(request: RunRequest) -> Path:
    """Train or resume the run, and return its directory."""
    began, plan = time.monotonic(), make_plan(request.settings)
    fingerprints, settings = plan.fingerprints(), plan.settings
    for run in (request.out if request.resume else None, request.parent_run):
        if run and (config := begun_run(run)):
            settings = with_choices_of(config, settings)
    settings = with_precision(settings)
    request, plan = replace(request, settings=settings), replace(plan, settings=settings)
    if request.parent_run and request.out and not request.out.exists():
        fork(request, fingerprints)
    remarks, config = list(request.remarks), None
    if request.resume and request.out and (config := begun_run(request.out)):
        changes = _allowed_changes(request, config, fingerprints)
        if is_finished(request.out) and not has_more_steps(config, settings):
            remarks.append(f"The run in {request.out} has finished already. Nothing was changed.")
            show("\n".join(remarks))
            return request.out
        if is_finished(request.out):
            require_checkpoint(request.out)
        remarks[:0] = (f"Changed: {change}" for change in changes)
    directory = RunDirectory.claim(request.out, settings.recipe, request.resume)
    attempt = Attempt(request, plan, directory, fingerprints)
    # A tracker can be slow to finish, so it is closed after the last checkpoint and the summary.
    trackers = tracking(settings, directory.path)
    with directory, trackers, attempt.interrupts.installed(), attempt.summarised(began):
        if not config:  # A run that has begun is not changed until the preflight has passed.
            attempt.store_request()
        attempt.introduce(f"in {directory.path}", remarks)
        if is_served(settings.model):
            attempt.evaluate_served()
        else:
            attempt.prepare().run(request.stop_after)
    return directory.path


def _allowed_changes(
    request: RunRequest, config: Mapping[str, Any], fingerprints: Mapping[str, str]
) -> list[str]:
    """List what has changed since the run began. Raise ConfigError if it cannot be resumed."""
    assert request.out
    extendable = extendable_stages(request.out, config)
    changes = check_unchanged(config, request.settings, fingerprints, extendable)
    packages = (
        f"{package} was {config['versions'].get(package)} and is now {version}"
        for package, version in package_versions().items()
        if version != config["versions"].get(package)
    )
    return [*changes, *config["rescored"], *packages]


@_one_run_at_a_time()
def check(request: RunRequest) -> None:
    """Run only the preflight checks, in a temporary directory."""
    plan = make_plan(request.settings)
    with RunDirectory.temporary(request.out) as directory:
        attempt = Attempt(request, plan, directory, fingerprints={})
        with attempt.interrupts.installed():
            attempt.introduce("preflight only")
            attempt.prepare(shows_a_trace=True).sample_first_groups()
    count = len(attempt.findings.warnings)
    show(f"\nReady to run{f', with {count} warning' + 's' * (count > 1) if count else ''}.")
