"""What the terminal shows of a stage."""

import math
import textwrap
import time
from collections.abc import Callable, Mapping

from playtune.config.settings import SFT, Distill, Stage
from playtune.evaluation.results import Result
from playtune.evaluation.table import describe
from playtune.games.types import Episode
from playtune.runs.plan import PlannedStage
from playtune.runs.progress import Forecast, duration

SECONDS_BETWEEN_LINES = 15
_SHOWN_SCALARS = {
    "sft": {"train/loss": "loss {:.3f}"},
    "grpo": {
        "rollout/reward/mean": "reward {:+.3f}",
        "rollout/valid": "valid {:4.0%}",
        "rollout/flat_groups": "flat groups {:4.0%}",
        "grad_norm": "gradient {:.2f}",
    },
    "distill": {
        "reverse_kl": "reverse KL {:.3f}",
        "gold_loss": "gold {:.3f}",
        "finish_rate": "finished {:4.0%}",
        "grad_norm": "gradient {:.2f}",
    },
}


class Narrator:
    def __init__(self, say: Callable[[str], None], forecast: Forecast) -> None:
        self._say, self._forecast = say, forecast
        self._last_line = -math.inf

    def stage(self, planned: PlannedStage) -> None:
        stage = planned.stage
        changes = "".join(f", {name} {value}" for name, value in stage.game.items())
        if not stage.steps:
            what = "skipped"
        elif isinstance(stage, SFT):
            source = "the game's scripted teacher"
            if stage.traces:
                source = f"the {len({each.origin for each in planned.traces})} in {stage.traces}"
            what = f"{stage.steps} SFT steps of {stage.batch_size} traces from {source}{changes}"
        elif isinstance(stage, Distill):
            own = f"{stage.groups * stage.group_size} own answers"
            parts = [own] * (stage.gold_weight < 1 or stage.gold_decay > 0)
            parts += [f"{stage.batch_size} gold ones"] * (stage.gold_weight > 0)
            teacher = stage.teacher or "the model before pruning"
            what = f"{stage.steps} steps of {' and '.join(parts)}{changes}; taught by {teacher}"
        else:
            what = (
                f"{stage.steps} GRPO steps of {stage.groups} groups of {stage.group_size}"
                f"{changes}; rewards {', '.join(stage.rewards)}"
            )
            if planned.game.seats > 1:
                what += f"; against {', '.join(stage.opponents)}; {stage.estimator} advantages"
        self._say(f"\n{stage.name}: {what}")

    def step(self, stage: Stage, step: int, scalars: Mapping[str, float]) -> None:
        if step in (1, stage.steps) or time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            forms = _SHOWN_SCALARS[stage.kind]
            shown = [form.format(scalars[key]) for key, form in forms.items() if key in scalars]
            left = f"run: about {duration(self._forecast.seconds_left())} left"
            self._say("  ".join([f"  step {step:3}/{stage.steps}", *shown, left]))

    def validation(self, result: Result, example: Episode | None) -> None:
        self._say(f"  Validation on {result['n']} games: {describe(result)}")
        if example and example.turns:
            for label, text in (
                ("Prompt", example.turns[-1].messages[-1]["content"]),
                ("Answer", example.text),
                ("Action", f"{example.action} (score {example.score:+.3f})"),
            ):
                self._say(f"  {label}: {textwrap.indent(text, ' ' * 10).lstrip(' ')}")
