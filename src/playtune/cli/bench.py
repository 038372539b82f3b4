"""The `bench` command."""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from playtune.cli.options import add_json, require_writable
from playtune.config.profiles import PROFILES, RANDOM_MODELS, choose_profile
from playtune.config.recipe import Recipe
from playtune.config.resolve import parse_assignment, resolve
from playtune.config.settings import GRPO, Settings
from playtune.diagnostics.bench import runner
from playtune.diagnostics.bench.results import growth_table, race_table
from playtune.diagnostics.bench.workloads import WORKLOADS
from playtune.models.backends.precision import with_precision
from playtune.storage.directory import package_versions
from playtune.utils.errors import ConfigError, unknown
from playtune.utils.terminal import show

FORMAT = 1
_MOST_ROUNDS = 100
_SETTINGS = (
    *("model", "lora_rank", "lora_alpha", "context", "token_budget"),
    *("cpu_precision", "load_in_4bit", "sampler", "prefix_sharing", "unsloth_loss", "drafts"),
)


def bench(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    rounds = (1 if options.quick else 3) if options.rounds is None else options.rounds
    if not 1 <= rounds <= _MOST_ROUNDS:
        raise ConfigError(f"--rounds takes 1 to {_MOST_ROUNDS}, not {rounds}.")
    settings = _settings(options)
    if options.json is not None:
        require_writable(options.json)
    settings = with_precision(settings)
    key, measure, table = (
        ("scaling", runner.scale, growth_table)
        if options.scaling
        else ("workloads", partial(runner.race, tunes_peer=not options.quick), race_table)
    )
    peer = "Unsloth's GRPOTrainer" if settings.backend == "gpu" else "TRL's GRPOTrainer"
    precision = f" in {settings.cpu_precision}" if settings.backend == "cpu" else ""
    against = "alone" if options.scaling else f"against {peer}"
    show(f"playtune {against}, with {settings.model}{precision}")
    if options.quick:
        show(
            "With a quarter of the rollouts, fewer tokens are shared, so the speedups are lower "
            "than at full size."
        )
    document: dict[str, Any] = {
        "format": FORMAT,
        "settings": settings.model_dump(include={"profile", "backend", *_SETTINGS}),
        "quick": options.quick,
        "preloaded": os.environ.get("LD_PRELOAD", ""),
        "versions": package_versions(),
        key: {},
    }
    with tempfile.TemporaryDirectory(prefix="playtune-bench-") as scratch:
        settings = runner.with_model_at_hand(settings, Path(scratch))
        for name in dict.fromkeys(options.workload or WORKLOADS):
            show(f"\n{name}")
            workload = WORKLOADS[name].quarter() if options.quick else WORKLOADS[name]
            document[key][name] = measure(settings, workload, rounds, Path(scratch))
            show(table(document[key][name]))
            # Write after each workload, so that an interruption loses at most one.
            if options.json:
                options.json.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _settings(options: argparse.Namespace) -> Settings:
    flags = [("model", options.model)] if options.model is not None else []
    flags += map(parse_assignment, options.set)
    for key, _ in flags:
        if key not in _SETTINGS:
            raise unknown("setting of the benchmark", key, _SETTINGS)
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
        "turns. One round of all four workloads takes about 15 minutes on two cores.",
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
