"""Times the steps of each trainer in turn, for several rounds."""

from pathlib import Path
from typing import Any

from playtune.config.profiles import RANDOM_MODELS
from playtune.config.settings import MOST_SEQUENCES, Settings
from playtune.diagnostics.bench import processes
from playtune.diagnostics.bench.results import BenchJob, Measurement, PeerSettings, compare, growth
from playtune.diagnostics.bench.workloads import WORDS, Workload
from playtune.utils.errors import ConfigError
from playtune.utils.terminal import show

SCALE = 10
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
    processes.apart(settings, scratch, _BUILD_MODEL, folder, texts, settings.model)
    return settings.model_copy(update={"model": str(folder)})


def against_stock(
    settings: Settings, workload: Workload, rounds: int, scratch: Path, tunes_peer: bool = True
) -> dict[str, Any]:
    job = _job(settings, workload, scratch)
    if tunes_peer:
        how = processes.apart(settings, scratch, _PEER_SETTINGS, job)
    else:
        how = PeerSettings.untuned(settings, workload.rollouts, on_a_cpu=4)
    attention = f" and {how.attention} attention" if how.attention else ""
    verb = "is fastest with" if tunes_peer else "has"
    show(f"  The stock trainer {verb} micro-batches of {how.micro_batch}{attention}.")
    ours, stock = [], []
    for number in range(1, rounds + 1):
        ours.append(_measure(f"round {number}, playtune", _OURS, job))
        stock.append(_measure(f"round {number}, stock", _STOCK, job, how))
    return compare(workload, ours, stock, how)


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
    measured: Measurement = processes.apart(job.settings, job.scratch, function, job, *more)
    if measured.tokens_generated != (wanted := job.workload.tokens_generated):
        raise ConfigError(
            f"In {label}, a step generated {measured.tokens_generated:g} tokens and not {wanted}, "
            "so the times cannot be compared. Reinstall the pinned packages."
        )
    show(f"  {label}: {', '.join(f'{seconds:.2f}' for seconds in measured.seconds)} s")
    return measured
