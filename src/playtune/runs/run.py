"""The stages and evaluations of a run, on a loaded model."""

import math
import textwrap
import time
from functools import partial
from typing import Any

from playtune.backends.base import Backend, Weights
from playtune.config.settings import GRPO, SFT
from playtune.evaluation.holdout import play_final, play_validation
from playtune.evaluation.results import compare, summarise, verdict
from playtune.evaluation.table import describe, final_table
from playtune.runs.directory import RunDirectory
from playtune.runs.plan import Plan, PlannedStage
from playtune.runs.progress import Forecast, Goodput, answers_per_step, duration, validates_at
from playtune.traces.batches import batches
from playtune.training.grpo import GameTrainer
from playtune.training.rollout import Rollout, collect
from playtune.training.sft import WarmStartTrainer
from playtune.training.trainer import Scalars
from playtune.training.watchdog import Watchdog

SECONDS_BETWEEN_LINES = 15
_SHOWN_SCALARS = {
    "sft": {"train/loss": "loss {:.3f}"},
    "grpo": {
        "rollout/reward/mean": "reward {:+.3f}",
        "rollout/valid": "valid {:4.0%}",
        "rollout/flat_groups": "flat groups {:4.0%}",
        "grad_norm": "gradient {:.2f}",
    },
}


class Run:
    def __init__(
        self, plan: Plan, backend: Backend, directory: RunDirectory, summary: dict[str, Any]
    ) -> None:
        self.plan, self.backend, self.directory, self.summary = plan, backend, directory, summary
        self.settings = backend.settings
        self._forecast = Forecast(self.settings)
        self._goodput = Goodput()
        self._watchdog = Watchdog()
        self._steps_taken = 0
        self._last_line = -math.inf
        self._best: tuple[float, Weights] | None = None

    def run(self) -> None:
        stages = self.plan.stages
        first_rl = next((i for i, each in enumerate(stages) if isinstance(each.stage, GRPO)), 0)
        for planned in stages[:first_rl]:
            self._train(planned)
        start = self.backend.snapshot()
        for planned in stages[first_rl:]:
            self._train(planned)
        if self.settings.final_adapter == "best" and self._best:
            self.directory.say("\nGoing on with adapters/best.")
            self.backend.restore(self._best[1])
        if self.settings.final_evaluation:
            self._prove(start)
        if self.settings.export:
            self.backend.export(self.directory.path / "final_merged")
            self.directory.say(f"\nThe merged model is in {self.directory.path / 'final_merged'}")

    def _train(self, planned: PlannedStage) -> None:
        stage, scratch = planned.stage, self.directory.scratch
        if not stage.steps:
            self.directory.say(f"\n{stage.name}: skipped")
            return
        on_step = partial(self._after_step, stage)
        changes = "".join(f", {name} {value}" for name, value in stage.game.items())
        trainer: WarmStartTrainer | GameTrainer
        if isinstance(stage, SFT):
            source = "the game's scripted teacher"
            if stage.traces:
                source = f"the {len({each.origin for each in planned.traces})} in {stage.traces}"
            what = f"SFT steps of {stage.batch_size} traces from {source}{changes}"
            rows = batches(stage, planned.traces, self.backend.chat, self.settings.context)
            trainer = WarmStartTrainer(self.backend, stage, rows, scratch, on_step)
        else:
            what = (
                f"GRPO steps of {stage.groups} groups of {stage.group_size}{changes}; "
                f"rewards {', '.join(stage.rewards)}"
            )
            rollouts = partial(self._collect, planned, stage)
            trainer = GameTrainer(self.backend, stage, rollouts, scratch, on_step)
        self.directory.say(f"\n{stage.name}: {stage.steps} {what}")
        trainer.train()

    def _collect(self, planned: PlannedStage, stage: GRPO, number: int) -> Rollout:
        rollout = collect(self.backend, planned.game, planned.rewards, stage, number)
        group = number % stage.groups  # one group a step is kept, a different one each time
        for answer in range(stage.group_size):
            self.directory.add_episodes(
                f"train_{stage.name}",
                [rollout.episodes[group * stage.group_size + answer]],
                step=self._steps_taken + 1,
                rewards={name: table[group, answer] for name, table in rollout.rewards.items()},
            )
        self._watchdog.watch(rollout)
        return rollout

    def _after_step(self, stage: SFT | GRPO, step: int, scalars: Scalars) -> None:
        self._steps_taken += 1
        self._forecast.record(stage.kind, answers_per_step(stage), scalars["step_time_ms"] / 1000)
        if step in (1, stage.steps) or time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            shown = [form.format(scalars[key]) for key, form in _SHOWN_SCALARS[stage.kind].items()]
            left = f"run: about {duration(self._forecast.seconds_left())} left"
            self.directory.say("  ".join([f"  step {step:3}/{stage.steps}", *shown, left]))
        with self._goodput.after_step():
            if step == stage.steps:
                self.backend.save_adapter(self.directory.path / "adapters" / stage.name)
            if self.settings.validation_games and validates_at(stage, step):
                scalars |= self._validate(stage, step)
        scalars |= self._goodput.scalars()
        self.directory.add_metrics(self._steps_taken, stage.name, scalars)

    def _validate(self, stage: SFT | GRPO, step: int) -> Scalars:
        with self._forecast.evaluating(self.settings.validation_games):
            episodes = play_validation(self.backend, self.plan.game)
        result = summarise(self.plan.game, episodes)
        place = {"stage": stage.name, "step": self._steps_taken}
        self.directory.add_episodes("validation", episodes, **place)
        validations = self.summary.setdefault("validation", [])
        validations.append(place | result)
        self.directory.say(f"  Validation on {result['n']} games: {describe(result)}")
        if step == stage.steps:
            example = episodes[(len(validations) - 1) % len(episodes)]
            for label, text in (
                ("Prompt", example.turns[-1].messages[-1]["content"]),
                ("Answer", example.text),
                ("Action", f"{example.action} (score {example.score:+.3f})"),
            ):
                self.directory.say(f"  {label}: {textwrap.indent(text, ' ' * 10).lstrip(' ')}")
        score = result["score"]["mean"]
        if self._best is None or score > self._best[0]:
            self._best = score, self.backend.snapshot()
            self.backend.save_adapter(self.directory.path / "adapters" / "best")
            self.summary["best"] = place
        return {"validation/score": score, "validation/valid": result["valid_rate"]}

    def _prove(self, start: Weights) -> None:
        self.directory.say(f"\nPlaying {self.settings.final_games} final games")
        game, played = self.plan.game, {}
        controls = game.controls()
        for name, episodes in play_final(self.backend, game, controls, start):
            played[name] = episodes
            self.directory.add_episodes(f"final_{name}", episodes)
            self.directory.say(f"  {name} has played")
        required = [control.name for control in controls if control.required]
        final = compare(game, played.pop("model"), played, required)
        self.summary.update(final=final, verdict=verdict(final))
        self.directory.say(f"\n{final_table(final)}")
