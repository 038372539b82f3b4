"""The race's jobs and results, and their summary as JSON and as a table."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from playtune.config.settings import GRPO, Settings


@dataclass(frozen=True)
class RaceJob:
    settings: Settings
    mark: float
    scratch: Path
    cap: float = float("inf")
    """A trainer stops after the step in which its training time passes this many seconds."""

    @property
    def stage(self) -> GRPO:
        stage = self.settings.stages[-1]
        assert isinstance(stage, GRPO)
        return stage

    @property
    def start(self) -> Path:
        """The file of the warm start's weights, which every trainer begins with."""
        return self.scratch / "start.safetensors"

    def weights_at(self, step: int) -> Path:
        return self.scratch / f"step{step}.safetensors"


@dataclass(frozen=True)
class Cost:
    """What training has cost so far. Loading and validation are not counted."""

    steps: int = 0
    seconds: float = 0.0
    sampled_tokens: int = 0
    decode_steps: int = 0

    def after_step(self, seconds: float, sampled_tokens: int, decode_steps: int) -> "Cost":
        return Cost(
            self.steps + 1,
            self.seconds + seconds,
            self.sampled_tokens + sampled_tokens,
            self.decode_steps + decode_steps,
        )


@dataclass(frozen=True)
class Finish:
    """A trainer's cost when it reached the mark, or else when it was stopped."""

    cost: Cost
    reached: bool
    scores: dict[int, float]
    """The validation scores by step."""
    learning_rate: float

    def as_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        return {**fields.pop("cost"), **fields}


def best_of(finishes: Sequence[Finish]) -> Finish:
    """Return the soonest to reach the mark, or the one that came closest if none did."""
    if reached := [finish for finish in finishes if finish.reached]:
        return min(reached, key=lambda finish: finish.cost.seconds)
    return max(finishes, key=lambda finish: max(finish.scores.values()))


def summarise(
    mark: float, start: float, ours: Finish, plain: Finish, stock: Sequence[Finish]
) -> dict[str, Any]:
    # A learning rate that was stopped might have reached the mark in its very next step.
    soonest = min(finish.cost.seconds for finish in stock)
    best = best_of(stock)
    seconds = best.cost.seconds if best.reached else soonest
    return {
        "mark": mark,
        "start": start,
        "speedup": seconds / ours.cost.seconds if ours.reached else None,
        "ours": ours.as_dict(),
        "plain": plain.as_dict(),
        "stock": best.as_dict(),
        "stock_by_learning_rate": [finish.as_dict() for finish in stock],
    }


def race_table(result: Mapping[str, Any]) -> str:
    lines = [f"  {'':10}reached   best score   steps   seconds   sampled tokens   decode steps"]
    for name, key in (("playtune", "ours"), ("plain", "plain"), ("stock", "stock")):
        row = result[key]
        lines.append(
            f"  {name:10}{'yes' if row['reached'] else 'no':>7}{max(row['scores'].values()):13.3f}"
            f"{row['steps']:8}{row['seconds']:10.1f}{row['sampled_tokens']:17,}"
            f"{row['decode_steps']:15,}"
        )
    if result["speedup"] is None:
        conclusion = "playtune did not reach the mark, so there is no speedup."
    elif result["stock"]["reached"]:
        conclusion = f"Speedup {result['speedup']:.2f}."
    else:
        conclusion = f"Speedup over {result['speedup']:.2f}: the stock trainer was stopped first."
    return "\n".join(["", *lines, f"  {conclusion}"])
