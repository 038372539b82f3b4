"""Loading, sampling, log-probabilities and export, on a CPU or through Unsloth on a GPU."""

import ctypes
import logging
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING

from playtune.config.settings import ModelSpec

if TYPE_CHECKING:
    from playtune.models.backends.base import Backend

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def import_stack(spec: ModelSpec, scratch: Path) -> None:
    """Import and configure the libraries that the backend needs.

    Call this before any import of transformers or TRL, because Unsloth has to patch them first.
    """
    for switch in ("HF_HUB_DISABLE_TELEMETRY", "UNSLOTH_DISABLE_STATISTICS", "VLLM_NO_USAGE_STATS"):
        os.environ.setdefault(switch, "1")
    if spec.backend == "gpu":
        from playtune.models.backends.unsloth_import import import_unsloth

        import_unsloth(spec, scratch)
    elif platform.libc_ver()[0] == "glibc":
        # By default, glibc would return each pass's activations to the system, and the next pass
        # would pay page faults to get the memory back.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # This is the largest value that glibc accepts.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
    # PEFT imports bitsandbytes, which would warn of a 4-bit CPU kernel that playtune never uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_backend(spec: ModelSpec, scratch: Path) -> "Backend":
    if spec.backend == "gpu":
        from playtune.models.backends.gpu import GpuBackend

        return GpuBackend(spec, scratch)
    from playtune.models.backends.cpu import CpuBackend

    return CpuBackend(spec)
