"""Runs each trainer in turn in a fresh process, so that their peak memory is measured apart."""

import math
import multiprocessing
import os
import pkgutil
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from playtune.config.profiles import RANDOM_MODELS
from playtune.config.settings import MOST_SEQUENCES, Settings
from playtune.diagnostics.bench.results import BenchJob, Measurement, PeerSettings, compare, growth
from playtune.diagnostics.bench.workloads import WORDS, Workload
from playtune.models.backends import import_stack
from playtune.utils.errors import ConfigError
from playtune.utils.terminal import show

SCALE = 10
_NO_MEMORY = "To use less memory, pass a smaller --model or lower token_budget."
# These functions are given by name, so that this process imports no heavy library.
_BUILD_MODEL = "playtune.models.random_qwen3:build_random_model"
_OURS = "playtune.diagnostics.bench.ours:measure"
_STOCK = "playtune.diagnostics.bench.stock:measure"
_PEER_SETTINGS = "playtune.diagnostics.bench.stock:fastest_settings"


def with_model_at_hand(settings: Settings, scratch: Path) -> Settings:
    """Build the model if it is a random one, and return settings that point to it."""
    if settings.model not in RANDOM_MODELS:
        return settings
    folder, texts = scratch / "model", [f"{WORDS} {WORDS}"]
    _apart(settings, scratch, _BUILD_MODEL, folder, texts, settings.model)
    return settings.model_copy(update={"model": str(folder)})


def race(
    settings: Settings, workload: Workload, rounds: int, scratch: Path, tunes_peer: bool = True
) -> dict[str, Any]:
    job = _job(settings, workload, scratch)
    how = _apart(settings, scratch, _PEER_SETTINGS, job) if tunes_peer else _untuned(job)
    attention = f" and {how.attention} attention" if how.attention else ""
    verb = "is fastest with" if tunes_peer else "has"
    show(f"  The stock trainer {verb} micro-batches of {how.micro_batch}{attention}.")
    ours, stock = [], []
    for number in range(1, rounds + 1):
        ours.append(_measure(f"round {number}, playtune", _OURS, job))
        stock.append(_measure(f"round {number}, stock", _STOCK, job, how))
    return compare(workload, ours, stock, how)


def _untuned(job: BenchJob) -> PeerSettings:
    if job.settings.backend == "gpu":
        return PeerSettings(job.workload.rollouts)
    # torch's fused attention gains nothing from bf16 instructions.
    attention = "eager" if job.settings.cpu_precision == "bf16" else "sdpa"
    return PeerSettings(math.gcd(job.workload.rollouts, 4), attention)


def scale(settings: Settings, workload: Workload, rounds: int, scratch: Path) -> dict[str, Any]:
    """Measure playtune alone, on the workload and on ten times as many rollouts."""
    usual, tenfold = (_job(settings, shape, scratch) for shape in (workload, workload.times(SCALE)))
    small, large = [], []
    for number in range(1, rounds + 1):
        small.append(_measure(f"round {number}, original", _OURS, usual))
        large.append(_measure(f"round {number}, tenfold", _OURS, tenfold))
    return growth(small, large)


def _job(settings: Settings, workload: Workload, scratch: Path) -> BenchJob:
    update = {
        "max_answer_tokens": workload.answer_tokens,
        "max_num_seqs": min(workload.rollouts, MOST_SEQUENCES),
    }
    return BenchJob(settings.model_copy(update=update), workload, scratch)


def _measure(label: str, function: str, job: BenchJob, *more: Any) -> Measurement:
    measured: Measurement = _apart(job.settings, job.scratch, function, job, *more)
    if measured.tokens_generated != (wanted := job.workload.tokens_generated):
        raise ConfigError(
            f"In {label}, a step generated {measured.tokens_generated:g} tokens and not {wanted}, "
            "so the times cannot be compared. Reinstall the pinned packages."
        )
    show(f"  {label}: {', '.join(f'{seconds:.2f}' for seconds in measured.seconds)} s")
    return measured


def _apart(settings: Settings, scratch: Path, function: str, *arguments: Any) -> Any:
    """Call the named function in a fresh process, and return its result."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_call, settings, scratch, function, arguments).result()
        except BrokenExecutor:
            raise ConfigError(f"A process of the benchmark was killed. {_NO_MEMORY}") from None
        except KeyboardInterrupt:
            # Otherwise the pool would wait for the child's step to end.
            for child in multiprocessing.active_children():
                child.terminate()
            raise


def _call(settings: Settings, scratch: Path, function: str, arguments: tuple[Any, ...]) -> Any:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import_stack(settings, scratch)
    import torch

    try:
        return pkgutil.resolve_name(function)(*arguments)
    except torch.OutOfMemoryError:
        raise ConfigError(f"The GPU is out of memory. {_NO_MEMORY}") from None


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
