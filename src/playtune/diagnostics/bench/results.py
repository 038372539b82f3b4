"""The benchmark's jobs and measurements, and their summaries as JSON and as a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from playtune.config.settings import GRPO, Settings
from playtune.diagnostics.bench.workloads import Workload

_GIB = 2**30


@dataclass(frozen=True)
class BenchJob:
    settings: Settings
    workload: Workload
    scratch: Path

    @property
    def warm_up_steps(self) -> int:
        """Return the number of untimed steps.

        A GPU compiles its kernels in the first steps, and a CPU's first step touches new memory.
        """
        return 3 if self.settings.backend == "gpu" else 1

    @property
    def stage(self) -> GRPO:
        return GRPO(
            name="bench",
            rewards=["varied"],
            steps=self.warm_up_steps + (5 if self.settings.backend == "gpu" else 1),
            groups=self.workload.groups,
            group_size=self.workload.group_size,
            mask_truncated=False,  # Every answer runs to the token limit.
        )


@dataclass(frozen=True)
class PeerSettings:
    micro_batch: int
    attention: str | None = None
    """The attention implementation, as transformers names it. Unsloth uses its own."""

    @classmethod
    def untuned(cls, settings: Settings, rollouts: int, on_a_cpu: int) -> "PeerSettings":
        """Return the usual best settings. `on_a_cpu` is the micro-batch to aim for there."""
        if settings.backend == "gpu":
            return cls(rollouts)
        # torch's fused attention gains nothing from bf16 instructions.
        attention = "eager" if settings.cpu_precision == "bf16" else "sdpa"
        return cls(math.gcd(rollouts, on_a_cpu), attention)


@dataclass(frozen=True)
class Measurement:
    """The timed steps of one process. The counts are per step."""

    seconds: list[float]
    peak_bytes: int
    working_bytes: int
    """The peak memory, minus the memory in use before the first timed step."""
    tokens_generated: float
    distinct_answers: float
    tokens_computed: float
    """The tokens that passed through the trainer's model. This leaves out vLLM's tokens."""
    matmul_flops: float
    machine_flops_per_sec: float
    device: str


def compare(
    workload: Workload, ours: Sequence[Measurement], stock: Sequence[Measurement], how: PeerSettings
) -> dict[str, Any]:
    """Compare playtune with the stock trainer. Each has one measurement for each round."""
    rate = max(measured.machine_flops_per_sec for measured in (*ours, *stock))
    playtune, peer = _summary(ours, rate), _summary(stock, rate)
    by_round = [median(b.seconds) / median(a.seconds) for a, b in zip(ours, stock, strict=True)]
    return {
        "speedup": peer["seconds"]["median"] / playtune["seconds"]["median"],
        "speedup_by_round": by_round,
        "memory_ratio": playtune["peak_gib"] / peer["peak_gib"],
        "playtune": playtune,
        "stock": peer | asdict(how),
        "shape": asdict(workload),
        "device": ours[0].device,
        "machine_gflops": rate / 1e9,
    }


def growth(small: Sequence[Measurement], large: Sequence[Measurement]) -> dict[str, Any]:
    rate = max(measured.machine_flops_per_sec for measured in (*small, *large))
    before, after = _summary(small, rate), _summary(large, rate)
    return {
        "time_ratio": after["seconds"]["median"] / before["seconds"]["median"],
        "working_memory_ratio": after["working_gib"] / before["working_gib"],
        "small": before,
        "large": after,
        "device": small[0].device,
        "machine_gflops": rate / 1e9,
    }


def _summary(rounds: Sequence[Measurement], flops_per_sec: float) -> dict[str, Any]:
    seconds = [step for measured in rounds for step in measured.seconds]
    flops = median(measured.matmul_flops for measured in rounds)
    return {
        "seconds": {"median": median(seconds), "min": min(seconds), "max": max(seconds)},
        "peak_gib": median(measured.peak_bytes for measured in rounds) / _GIB,
        "working_gib": median(measured.working_bytes for measured in rounds) / _GIB,
        "tokens_generated": median(measured.tokens_generated for measured in rounds),
        "distinct_answers": median(measured.distinct_answers for measured in rounds),
        "tokens_computed": median(measured.tokens_computed for measured in rounds),
        "matmul_share": flops / median(seconds) / flops_per_sec,
    }


def step_table(result: Mapping[str, Any]) -> str:
    rounds = result["speedup_by_round"]
    return _table(
        result,
        {"playtune": result["playtune"], "stock": result["stock"]},
        f"Speedup {result['speedup']:.2f} ({min(rounds):.2f} to {max(rounds):.2f} by round), "
        f"with {result['memory_ratio']:.2f} of the memory.",
    )


def growth_table(result: Mapping[str, Any]) -> str:
    return _table(
        result,
        {"original": result["small"], "tenfold": result["large"]},
        f"Ten times the rollouts take {result['time_ratio']:.2f} times as long, "
        f"with {result['working_memory_ratio']:.2f} of the working memory.",
    )


def _table(result: Mapping[str, Any], rows: Mapping[str, Any], conclusion: str) -> str:
    lines = [f"  {'':10}{'seconds a step [min, max]':28}peak GiB   tokens computed   matmul share"]
    for name, row in rows.items():
        seconds = "{median:.2f} [{min:.2f}, {max:.2f}]".format(**row["seconds"])
        lines.append(
            f"  {name:10}{seconds:28}{row['peak_gib']:8.2f}{row['tokens_computed']:18,.0f}"
            f"{row['matmul_share']:15.0%}"
        )
    machine = f"{result['device']}, {result['machine_gflops']:,.0f} GFLOP/s"
    return "\n".join(["", *lines, f"  {conclusion}", f"  On {machine}."])
