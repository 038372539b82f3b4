"""Imports Unsloth, which reads its switches once and rewrites TRL's trainers as it loads."""

import importlib.util
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from playtune.config.profiles import visible_device
from playtune.config.settings import Settings
from playtune.models.backends import machine
from playtune.utils.errors import ConfigError

INSTALL_HINT = 'Install requirements.txt, or the extra: pip install ".[gpu]".'
# Optional, but transformers imports them if they are there, and each fits one build of torch.
_BUILT_FOR_ONE_TORCH = ("torchaudio", "torchcodec")


def import_unsloth(settings: Settings, scratch: Path) -> None:
    if "unsloth" not in sys.modules:
        _first_import(settings, scratch)
    from trl import GRPOTrainer

    if GRPOTrainer.__name__ != "UnslothGRPOTrainer":
        raise ConfigError(
            "Unsloth has not patched TRL, so it found no usable GPU or came too late. Run doctor, "
            "and import neither trl nor transformers at the top of a recipe, game or reward."
        )


@cache
def vllm_import_error() -> str | None:
    """From another process, since a failed import leaves half of it behind."""
    command = [sys.executable, "-P", "-c", "from vllm import LLM"]
    probe = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if not probe.returncode:
        return None
    cause = probe.stderr.strip().rpartition("\n")[2] or f"status {probe.returncode}"
    culprits = [each for each in _BUILT_FOR_ONE_TORCH if each in probe.stderr]
    return f"{cause:.300}" + (f"; try: pip uninstall {' '.join(culprits)}" if culprits else "")


def _first_import(settings: Settings, scratch: Path) -> None:
    sampler = "model" if settings.full_training else settings.sampler
    for package in ("unsloth", "vllm") if sampler == "vllm" else ("unsloth",):
        if importlib.util.find_spec(package) is None:
            raise ConfigError(f"The GPU backend needs {package}. {INSTALL_HINT}")
    if fault := machine.compiler_fault() or machine.headers_fault():
        raise ConfigError(fault)
    if sampler == "vllm_or_model" and vllm_import_error():
        sampler, sys.modules["vllm"] = "model", None  # type: ignore[assignment]  # TRL would try it
    # With several cards in sight, the variables that TRL sets for vLLM make the next stage's
    # trainer a distributed one.
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_device()
    os.environ["UNSLOTH_DISABLE_CPU_FALLBACK"] = "1"
    # FlashInfer's sampler stops vLLM starting on a T4, and seeded requests never use it.
    os.environ.setdefault("UNSLOTH_VLLM_NO_FLASHINFER", "1")
    os.environ.setdefault("UNSLOTH_VLLM_STANDBY", "0" if sampler == "model" else "1")
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(scratch / "unsloth_compiled_cache"))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    try:
        importlib.import_module("unsloth")
    except Exception as error:
        raise ConfigError(
            f"Unsloth cannot start on this machine: {error}\n"
            "Run doctor; to do without a GPU, pass --profile cpu."
        ) from error
