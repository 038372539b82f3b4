"""Imports Unsloth, which reads its environment variables and patches TRL only as it loads."""

import importlib.util
import logging
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from playtune.config.profiles import visible_device
from playtune.config.settings import ModelSpec
from playtune.models.backends import machine
from playtune.models.backends.upstream import internal
from playtune.utils.errors import ConfigError
from playtune.utils.processes import start_python

INSTALL_HINT = 'Install requirements.txt, or the extra: pip install ".[gpu]".'
# These packages are optional, but transformers imports them if they are installed. Each works with
# only one build of torch.
_BUILT_FOR_ONE_TORCH = ("torchaudio", "torchcodec")
_TREE_ATTENTION = "unsloth.utils.prefix_grouper_kernel"
_SMALL_TILE = 32


def import_unsloth(spec: ModelSpec, scratch: Path) -> None:
    if "unsloth" not in sys.modules:
        _first_import(spec, scratch)
    from trl import GRPOTrainer

    if GRPOTrainer.__name__ != "UnslothGRPOTrainer":
        raise ConfigError(
            "Unsloth has not patched TRL: it found no usable GPU, or it was imported too late. "
            "Run doctor, and import neither trl nor transformers at the top of a recipe, game or "
            "reward."
        )


@cache
def vllm_import_error() -> str | None:
    """Return why vLLM cannot be imported, or None if it can.

    The import is tried in a subprocess, because a failed import leaves vLLM partly loaded.
    """
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    probe = start_python("-c", "from vllm import LLM", variables=None, errors="replace", **pipes)
    _, printed = probe.communicate()
    if not probe.returncode:
        return None
    cause = printed.strip().rpartition("\n")[2] or f"status {probe.returncode}"
    culprits = [package for package in _BUILT_FOR_ONE_TORCH if package in printed]
    return f"{cause:.300}" + (f"; try: pip uninstall {' '.join(culprits)}" if culprits else "")


def _first_import(spec: ModelSpec, scratch: Path) -> None:
    sampler = "model" if spec.full_training else spec.sampler
    for package in ("unsloth", "vllm") if sampler == "vllm" else ("unsloth",):
        if importlib.util.find_spec(package) is None:
            raise ConfigError(f"The GPU backend needs {package}. {INSTALL_HINT}")
    if fault := machine.compiler_fault() or machine.headers_fault():
        raise ConfigError(fault)
    if sampler == "vllm_or_model" and vllm_import_error():
        # Hide vLLM, or TRL would try to import it.
        sampler, sys.modules["vllm"] = "model", None  # type: ignore[assignment]
    # If several GPUs were visible, the variables that TRL sets for vLLM would make the next stage's
    # trainer a distributed one.
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_device()
    os.environ["UNSLOTH_DISABLE_CPU_FALLBACK"] = "1"
    _hide_flashinfer()
    _quiet_compilation_monitor()
    os.environ.setdefault("UNSLOTH_VLLM_STANDBY", "0" if sampler == "model" else "1")
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(scratch / "unsloth_compiled_cache"))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    try:
        importlib.import_module("unsloth")
    except Exception as error:
        raise ConfigError(
            f"Unsloth cannot start on this machine: {error}\n"
            "Run doctor. To train without a GPU, pass --profile cpu."
        ) from error
    _fit_attention_tiles()


def _hide_flashinfer() -> None:
    """Hide the FlashInfer package before Unsloth or vLLM is imported.

    FlashInfer's sampler stops vLLM from starting on a T4, and seeded requests never use it. Unsloth
    hides the package too, but only after vLLM has seen that it is installed. On an H100, vLLM would
    then try to tune it and fail to import it.
    """
    if os.environ.setdefault("UNSLOTH_VLLM_NO_FLASHINFER", "1") != "0":
        sys.modules["flashinfer"] = None  # type: ignore[assignment]


def _quiet_compilation_monitor() -> None:
    """Silence vLLM's warnings about kernels that are compiled during inference.

    vLLM watches the whole process, so it would report training's kernels as slow inference.
    """
    # Use a filter, because importing vLLM resets its loggers' levels but not their filters.
    monitor = logging.getLogger("vllm.utils.jit_monitor")
    monitor.addFilter(lambda record: record.levelno > logging.WARNING)
    os.environ.setdefault("TRITON_PRINT_AUTOTUNING", "0")


def _fit_attention_tiles() -> None:
    """Use smaller FlexAttention tiles on a GPU older than Ampere.

    Unsloth's tiles need 96 KiB of shared memory, and a T4 has 64 KiB. Unsloth reads the tile sizes
    from two environment variables when it is imported. But asking torch about the GPU before that
    would start CUDA without Unsloth's allocator settings, so the sizes are set after the import.
    """
    import torch

    if torch.cuda.get_device_capability() >= (8, 0):
        return
    for side in ("M", "N"):
        # Check that the constant exists, since otherwise setting it would change nothing.
        internal(f"{_TREE_ATTENTION}:_BF16_BLOCK_{side}")
        size = int(os.environ.get(f"PG_FLEX_BF16_BLOCK_{side}", _SMALL_TILE))
        setattr(internal(_TREE_ATTENTION), f"_BF16_BLOCK_{side}", size)
