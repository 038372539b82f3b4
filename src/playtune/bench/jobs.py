"""What the benchmark asks of a fresh process, and what it gets back."""

from dataclasses import dataclass
from pathlib import Path

from playtune.bench.workloads import Workload
from playtune.config.settings import GRPO, Settings


@dataclass(frozen=True)
class Job:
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
