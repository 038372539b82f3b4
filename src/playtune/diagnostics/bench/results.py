"""What the benchmark asks of a fresh process, and its figures as JSON and as a table."""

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
        """A GPU compiles its kernels in the first steps. A CPU's stock step takes minutes."""
        return 3 if self.settings.backend == "gpu" else 0

    @property
    def stage(self) -> GRPO:
        return GRPO(
            name="bench",
            rewards=["varied"],
            steps=self.warm_up_steps + (5 if self.settings.backend == "gpu" else 1),
            groups=self.workload.groups,
            group_size=self.workload.group_size,
            mask_truncated=False,  # every answer runs to the limit
        )


@dataclass(frozen=True)
class PeerSettings:
    micro_batch: int
    attention: str | None = None
    """transformers' name for it. Unsloth has its own."""


@dataclass(frozen=True)
class Measurement:
    """One process's timed steps. Counts are for one step."""

    seconds: list[float]
    peak_bytes: int
    working_bytes: int
    """The peak, less what was in use before the first timed step."""
    tokens_generated: float
    distinct_answers: float
    tokens_computed: float
    """Through the trainer's model, which leaves out what vLLM computes."""
    matmul_flops: float
    machine_flops_per_sec: float
    device: str


def compare(
    workload: Workload, ours: Sequence[Measurement], stock: Sequence[Measurement], how: PeerSettings
) -> dict[str, Any]:
    """`ours` and `stock` have one measurement for each round."""
    rate = max(each.machine_flops_per_sec for each in (*ours, *stock))
    own, peer = _summary(ours, rate), _summary(stock, rate)
    by_round = [median(b.seconds) / median(a.seconds) for a, b in zip(ours, stock, strict=True)]
    return {
        "speedup": peer["seconds"]["median"] / own["seconds"]["median"],
        "speedup_by_round": by_round,
        "memory_ratio": own["peak_gib"] / peer["peak_gib"],
        "playtune": own,
        "stock": peer | asdict(how),
        "shape": asdict(workload),
        "device": ours[0].device,
        "machine_gflops": rate / 1e9,
    }


def growth(small: Sequence[Measurement], large: Sequence[Measurement]) -> dict[str, Any]:
    rate = max(each.machine_flops_per_sec for each in (*small, *large))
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
    seconds = [step for each in rounds for step in each.seconds]
    flops = median(each.matmul_flops for each in rounds)
    return {
        "seconds": {"median": median(seconds), "min": min(seconds), "max": max(seconds)},
        "peak_gib": median(each.peak_bytes for each in rounds) / _GIB,
        "working_gib": median(each.working_bytes for each in rounds) / _GIB,
        "tokens_generated": median(each.tokens_generated for each in rounds),
        "distinct_answers": median(each.distinct_answers for each in rounds),
        "tokens_computed": median(each.tokens_computed for each in rounds),
        "matmul_share": flops / median(seconds) / flops_per_sec,
    }


def race_table(result: Mapping[str, Any]) -> str:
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
        {"as it is": result["small"], "tenfold": result["large"]},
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
