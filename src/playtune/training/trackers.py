"""Sets up the trackers in `report_to`, and ends their runs. Nothing is uploaded by default."""

import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from playtune.config.settings import Settings
from playtune.utils.errors import ConfigError
from playtune.utils.terminal import show


def require_trackers(settings: Settings) -> None:
    for name in settings.report_to:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(
                f"report_to={name} needs its package. Run pip install {name}, or in a checkout: "
                f"bash run.sh python -m pip install {name}"
            )


@contextmanager
def tracking(settings: Settings, run: Path) -> Iterator[None]:
    """Set the trackers' defaults, and finish the runs that they open, even after an error.

    Environment variables that are already set take priority, so Weights & Biases uploads only with
    WANDB_MODE=online. A tracker run that the caller opened earlier is left for the caller to
    finish.
    """
    earlier_runs = {name: _open_run(name) for name in settings.report_to}
    defaults = {
        "TENSORBOARD_LOGGING_DIR": str(run / "tensorboard"),
        "WANDB_DIR": str(run),
        "WANDB_MODE": "offline",
        "WANDB_PROJECT": "playtune",
        "WANDB_ERROR_REPORTING": "false",
    }
    wanted = tuple(name.upper() for name in settings.report_to)
    unset = {
        key: value
        for key, value in defaults.items()
        if key.startswith(wanted) and key not in os.environ
    }
    os.environ.update(unset)
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        for name in unset:
            os.environ.pop(name, None)
        for name, earlier in earlier_runs.items():
            if _open_run(name) not in (None, earlier):
                _finish(name, has_failed)


def close_writers(callbacks: Iterable[object]) -> None:
    """Close each trainer's TensorBoard writer, which transformers leaves open after an error."""
    for callback in callbacks:
        if writer := getattr(callback, "tb_writer", None):
            writer.close()


def _open_run(name: str) -> object:
    """Return the tracker's current run, or None. wandb and trackio have one for each process."""
    if not (tracker := sys.modules.get(name)):
        return None
    if name == "trackio":
        return tracker.context_vars.current_run.get()
    return tracker.run if name == "wandb" else None


def _finish(name: str, has_failed: bool) -> None:
    try:
        if name == "wandb":
            sys.modules[name].finish(exit_code=int(has_failed))
            # Without this, wandb would reuse this run's WANDB_DIR for the next run.
            sys.modules[name].teardown()
        else:
            sys.modules[name].finish()
    except Exception as error:  # A tracker's failure must not hide how the run ended.
        show(f"Warning: {name} could not finish its run ({error!r}).", sys.stderr)
