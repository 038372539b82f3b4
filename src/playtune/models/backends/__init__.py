"""Loading, sampling, log-probabilities and export, on a CPU or through Unsloth on a GPU."""

import ctypes
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING

from playtune.config.settings import Settings

if TYPE_CHECKING:
    from playtune.models.backends.base import Backend

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def import_stack(settings: Settings, scratch: Path) -> None:
    """Must come before any import of transformers or TRL, which Unsloth has to patch first."""
    for switch in ("HF_HUB_DISABLE_TELEMETRY", "UNSLOTH_DISABLE_STATISTICS", "VLLM_NO_USAGE_STATS"):
        os.environ.setdefault(switch, "1")
    if settings.backend == "gpu":
        from playtune.models.backends.unsloth_import import import_unsloth

        import_unsloth(settings, scratch)
    elif platform.libc_ver()[0] == "glibc":
        # Or each pass hands its activations back to the system, and the next faults them in again.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_backend(settings: Settings, scratch: Path) -> "Backend":
    if settings.backend == "gpu":
        from playtune.models.backends.gpu import GpuBackend

        return GpuBackend(settings, scratch)
    from playtune.models.backends.cpu import CpuBackend

    return CpuBackend(settings)
