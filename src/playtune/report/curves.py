"""The curves of a run, and where its time went, from metrics.jsonl."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from playtune.evaluation.stored import read_lines
from playtune.report.charts import curve_chart

_LEARNING = {
    "validation/score": "Validation score",
    "validation/reverse_kl": "Validation reverse KL",
    "rollout/score/mean": "Score in training",
    "rollout/reward/mean": "Reward, in total",
    "reverse_kl": "Reverse KL to the teacher",
    "gold_loss": "Gold loss",
    "sft": "Warm start's loss",
}
_HEALTH = {
    "rollout/valid": "Valid answers",
    "rollout/flat_groups": "Flat groups, which teach nothing",
    "rollout/length/mean": "Tokens an answer",
    "rollout/status/truncated": "Answers cut off",
    "loop_rate": "Answers that loop",
    "rollout/entropy": "Entropy a token",
    "train/mismatch/k3_kl": "Mismatch of sampler and policy",
    "train/kl": "KL to the reference",
    "grad_norm": "Gradient norm",
}
_MOST_REWARDS = 48


class Curves:
    def __init__(self, run: Path, validations: Sequence[Mapping[str, Any]] = ()) -> None:
        self._points: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(dict)
        self._spans: dict[str, tuple[int, int]] = {}
        self.steps = 0
        self.seconds: dict[str, float] = defaultdict(float)
        """By part of a step."""
        for each in validations:
            if not each["step"]:  # before a distillation, so it has no line among the metrics
                values = {"score": each["score"]["mean"], **each["metrics"]}
                self._add(0, each["stage"], {f"validation/{n}": v for n, v in values.items()})
        for line in read_lines(run / "metrics.jsonl"):
            self._add(line["step"], line["stage"], line["scalars"])

    def _add(self, step: int, stage: str, scalars: dict[str, float | None]) -> None:
        self._spans[stage] = self._spans.get(stage, (step, step))[0], step
        self.steps = step
        if "rollout/valid" not in scalars and "gold_lambda" not in scalars:
            scalars["sft"] = scalars.get("train/loss")
        for name, value in scalars.items():
            if value is not None and name.startswith("time/"):
                self.seconds[name.removeprefix("time/").removesuffix("_ms")] += value / 1000
            elif value is not None:
                line = "" if name.startswith("validation/") else stage  # one across all stages
                self._points[name].setdefault(line, []).append((step, value))

    def learning(self) -> list[Markup]:
        found = (re.fullmatch("rewards/(.*)/mean", name) for name in self._points)
        rewards = [(each[0], f"Reward: {each[1]}") for each in found if each]
        return self._charts(_LEARNING | dict(rewards[:_MOST_REWARDS]))

    def health(self) -> list[Markup]:
        return self._charts(_HEALTH)

    def _charts(self, titles: dict[str, str]) -> list[Markup]:
        return [self._chart(title, name) for name, title in titles.items() if name in self._points]

    def _chart(self, title: str, name: str) -> Markup:
        """Over the stages that have the curve, so that a long warm start leaves no blank."""
        lines = self._points[name]
        spans = {each: own for each, own in self._spans.items() if each in lines or "" in lines}
        return curve_chart(title, lines, spans)
