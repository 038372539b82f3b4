"""Sets up TRL's `report_to`, so that nothing leaves the machine unasked."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playtune.config.settings import Settings
from playtune.utils.errors import ConfigError


def require_trackers(settings: Settings) -> None:
    for name in settings.report_to:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(
                f"report_to={name} needs its package. Run pip install {name}, or in a checkout: "
                f"bash run.sh python -m pip install {name}"
            )


@contextmanager
def tracking(settings: Settings, run: Path) -> Iterator[None]:
    """The trackers' own variables win. So Weights & Biases uploads only with WANDB_MODE=online."""
    defaults = {
        "TENSORBOARD_LOGGING_DIR": str(run / "tensorboard"),
        "WANDB_DIR": str(run),
        "WANDB_MODE": "offline",
        "WANDB_PROJECT": "playtune",
        "WANDB_ERROR_REPORTING": "false",
    }
    wanted = tuple(name.upper() for name in settings.report_to)
    unset = {
        key: each
        for key, each in defaults.items()
        if key.startswith(wanted) and key not in os.environ
    }
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
