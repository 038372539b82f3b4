"""The `bench` command."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playtune.cli.options import add_json, require_writable
from playtune.config.profiles import PROFILES, RANDOM_MODELS, choose_profile
from playtune.config.recipe import Recipe
from playtune.config.resolve import parse_assignment, resolve
from playtune.config.settings import GRPO, Settings
from playtune.diagnostics.bench import runner
from playtune.diagnostics.bench.results import growth_table, step_table
from playtune.diagnostics.bench.workloads import WORKLOADS
from playtune.diagnostics.race.results import race_table
from playtune.diagnostics.race.runner import race
from playtune.diagnostics.race.tasks import TASKS
from playtune.models.backends.precision import with_precision
from playtune.storage.directory import package_versions
from playtune.utils.errors import ConfigError, unknown
from playtune.utils.exits import Interrupts
from playtune.utils.terminal import show

FORMAT = 1
_MOST_ROUNDS = 100
_OF_STEPS, _OF_RACES = ("workload", "rounds", "quick", "scaling"), ("task", "mark")
_SETTINGS = (
    *("model", "lora_rank", "lora_alpha", "context", "token_budget"),
    *("cpu_precision", "load_in_4bit", "sampler", "prefix_sharing", "unsloth_loss", "drafts"),
)

Results = Iterator[tuple[str, dict[str, Any]]]


def bench(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    _check_options(options)
    settings = _settings(options)
    if options.json is not None:
        require_writable(options.json)
    settings = with_precision(settings)
    peer = "Unsloth's GRPOTrainer" if settings.backend == "gpu" else "TRL's GRPOTrainer"
    precision = f" in {settings.cpu_precision}" if settings.backend == "cpu" else ""
    against = "alone" if options.scaling else f"against {peer}"
    show(f"playtune {against}, with {settings.model}{precision}")
    key = "races" if options.race else "scaling" if options.scaling else "workloads"
    document: dict[str, Any] = {
        "format": FORMAT,
        "settings": settings.model_dump(include={"profile", "backend", "seed", *_SETTINGS}),
        "quick": options.quick,
        "preloaded": os.environ.get("LD_PRELOAD", ""),
        "versions": package_versions(),
        key: {},
    }
    with Interrupts().installed(), tempfile.TemporaryDirectory(prefix="playtune-bench-") as scratch:
        settings = runner.with_model_at_hand(settings, Path(scratch))
        for name, result in (_races if options.race else _steps)(options, settings, Path(scratch)):
            document[key][name] = result
            # Write after each result, so that an interruption loses at most one.
            if options.json:
                options.json.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _steps(options: argparse.Namespace, settings: Settings, scratch: Path) -> Results:
    rounds = options.rounds or (1 if options.quick else 3)
    if options.quick:
        show(
            "With a quarter of the rollouts, fewer tokens are shared, so the speedups are lower "
            "than at full size."
        )
    for name in dict.fromkeys(options.workload or WORKLOADS):
        show(f"\n{name}")
        workload = WORKLOADS[name].quarter() if options.quick else WORKLOADS[name]
        if options.scaling:
            show(growth_table(result := runner.scale(settings, workload, rounds, scratch)))
        else:
            result = runner.against_stock(settings, workload, rounds, scratch, not options.quick)
            show(step_table(result))
        yield name, result


def _races(options: argparse.Namespace, settings: Settings, scratch: Path) -> Results:
    machine = settings.model_dump(include={"backend", "seed", *_SETTINGS})
    # Load every task first, so that a missing package is reported before any training.
    prepared = {name: TASKS[name].prepared(machine) for name in options.task or TASKS}
    for name, (ours, plain) in prepared.items():
        show(f"\n{name}")
        mark = TASKS[name].mark if options.mark is None else options.mark
        show(race_table(result := race(ours, plain, mark, scratch)))
        yield name, result


def _check_options(options: argparse.Namespace) -> None:
    for name in _OF_STEPS if options.race else _OF_RACES:
        if (value := getattr(options, name)) is not None and value is not False:
            fix = "does not apply to --race. Leave one out" if options.race else "needs --race"
            raise ConfigError(f"--{name} {fix}.")
    if options.rounds is not None and not 1 <= options.rounds <= _MOST_ROUNDS:
        raise ConfigError(f"--rounds takes 1 to {_MOST_ROUNDS}, not {options.rounds}.")
    if options.mark is not None and not 0 < options.mark <= 1:
        raise ConfigError(f"--mark takes a score above 0 and at most 1, not {options.mark:g}.")


def _settings(options: argparse.Namespace) -> Settings:
    flags = [("model", options.model)] if options.model is not None else []
    flags += map(parse_assignment, options.set)
    for key, _ in flags:
        if key not in _SETTINGS:
            raise unknown("setting of the benchmark", key, _SETTINGS)
    flags += [("seed", options.seed)] if options.seed is not None else []
    if options.race and "model" not in dict(flags):
        flags.append(("model", PROFILES["cpu"]["model"]))
    profile = choose_profile()[0] if options.profile == "auto" else options.profile
    recipe = Recipe(game="bench", stages=[GRPO(name="bench", rewards=["varied"])])
    settings = resolve(recipe, "bench", profile, flags)
    if settings.sampler == "vllm_or_model":  # Both trainers must use the same sampler.
        return settings.model_copy(update={"sampler": "vllm"})
    return settings


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="playtune bench",
        description="Times whole GRPO steps of playtune and of the stock GRPOTrainer, which take "
        "turns. With --race, it times how long each takes to reach a validation score.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--workload",
        action="append",
        choices=list(WORKLOADS),
        help="run only this workload; may be repeated (default: all)",
    )
    add_json(parser)
    parser.add_argument(
        "--rounds", type=int, metavar="N", help="how many times each trainer is timed (default 3)"
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="run one round with a quarter of the rollouts, which takes minutes",
    )
    parser.add_argument(
        "--scaling",
        action="store_true",
        help="time only playtune, at the usual size and with ten times the rollouts",
    )
    parser.add_argument(
        "--race", action="store_true", help="time whole trainings to a validation score, the mark"
    )
    parser.add_argument(
        "--task",
        action="append",
        choices=list(TASKS),
        help="race only on this task; may be repeated (default: all)",
    )
    parser.add_argument(
        "--mark",
        type=float,
        metavar="SCORE",
        help="race to this score, above 0 and at most 1, in place of each task's own",
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="the seed of every trainer (default 0)"
    )
    parser.add_argument(
        "--profile",
        choices=["auto", *PROFILES],
        default="auto",
        help="the profile that sets the backend and the model",
    )
    parser.add_argument(
        "--model",
        metavar="NAME_OR_PATH",
        help=f"use this model in place of the profile's; {' and '.join(RANDOM_MODELS)} need no "
        "download",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"change one of these settings: {', '.join(_SETTINGS)}",
    )
    return parser
