"""The commands that take a recipe's options: training, `check` and `gold`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from playtune.cli.options import add_assignments, add_trust_code, user_path
from playtune.cli.play import check_game
from playtune.config.profiles import PROFILES
from playtune.config.recipe import Recipe, load_recipe
from playtune.config.resolve import parse_assignment
from playtune.games import plugins
from playtune.pipeline.gold import write_gold_store
from playtune.pipeline.launch import check, launch
from playtune.pipeline.request import RunRequest, make_request
from playtune.plan import make_plan
from playtune.storage.claims import LOCK, require_empty, writable
from playtune.storage.directory import RunDirectory
from playtune.storage.resume import Flags
from playtune.storage.trust import guarding_run_code
from playtune.utils.errors import ConfigError

# Each of these options is short for one `--set`.
_SHORTHANDS = [
    ("--model", "model", "NAME_OR_PATH", "an instruct or base model, in place of the profile's"),
    ("--adapter", "adapter", "DIR", "start from this adapter, such as RUN/adapters/sft"),
    ("--data", "game.data", "FILE", "the game's data: a dataset, questions, or market prices"),
    ("--seed", "seed", "N", "the training seed (default 0)"),
    ("--steps", "steps", "N", "the number of steps in each GRPO or distillation stage"),
    (
        "--teacher",
        "distill.teacher",
        "MODEL",
        "the teacher for distillation: a model, a merged export or an adapter",
    ),
    (
        "--traces",
        "sft.traces",
        "FILE",
        "SFT conversations as JSON or JSON Lines, in place of the scripted teacher's",
    ),
    (
        "--rewards",
        "grpo.rewards",
        "LIST",
        "the rewards of each GRPO stage: a,b:0.5,c.py replaces them (b has weight 0.5), and "
        "-a,+c.py removes a and adds c.py",
    ),
]


def train(recipe: Recipe, name: str, arguments: list[str]) -> None:
    options = parse(recipe_parser(name), arguments)
    with guarding_run_code([options.out] if options.resume else [], options.trust_code):
        launch(request_from(recipe, name, options))


def named_recipe(
    command: str, arguments: list[str], parser: argparse.ArgumentParser
) -> tuple[Recipe, str, argparse.Namespace]:
    """Parse `RECIPE [options]`, and return the recipe, its name and the options."""
    if not arguments or arguments[0].startswith("-"):
        if {"-h", "--help"} & set(arguments):
            parser.parse_args(["--help"])
        raise ConfigError(f"Name a recipe first, as in: playtune {command}")
    options = parse(parser, arguments[1:])
    return load_recipe(arguments[0]), Path(arguments[0]).stem, options


def check_recipe(arguments: list[str]) -> None:
    has_profile = any(argument.partition("=")[0] == "--profile" for argument in arguments)
    is_named = bool(arguments) and not arguments[0].startswith("-")
    if is_named and not has_profile and _is_game(arguments[0]):
        check_game(arguments)
        return
    example = "check v2_phase_all --profile smoke\nOr name a game, to run its conformance checks."
    recipe, name, options = named_recipe(example, arguments, recipe_parser("check RECIPE"))
    if options.resume:
        raise ConfigError(
            "A resumed run runs the preflight checks itself. Leave out either check or --resume."
        )
    check(request_from(recipe, name, options))


def _is_game(name: str) -> bool:
    if name in plugins.bundled("recipe"):
        return False
    return name in plugins.bundled("game") or not hasattr(plugins.load("recipe", name), "recipe")


def request_from(recipe: Recipe, name: str, options: argparse.Namespace) -> RunRequest:
    return make_request(recipe, name, _flags(options), options.profile, options.out, options.resume)


def _flags(options: argparse.Namespace) -> Flags:
    flags: list[tuple[str, Any]] = [
        (key, value) for _, key, _, _ in _SHORTHANDS for value in vars(options)[key]
    ]
    for flag, key in (
        ("--traces", "sft.traces"),
        ("--adapter", "adapter"),
        ("--teacher", "distill.teacher"),
        ("--data", "game.data"),
    ):
        if len(vars(options)[key]) > 1:
            raise ConfigError(f"{flag} is given twice, but takes only one path.")
    if options.skip_sft:
        flags.append(("sft.steps", 0))
    return [*flags, *map(parse_assignment, options.set)]


def recipe_parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"playtune {name}", allow_abbrev=False)
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="DIR",
        help="the run directory (default runs/<recipe>_run<N>)",
    )
    parser.add_argument(
        "--profile",
        choices=["auto", *PROFILES],
        default="auto",
        help="the model and batch sizes; auto chooses them to fit the GPU, and smoke is a "
        "tiny test that downloads nothing",
    )
    for flag, key, metavar, meaning in _SHORTHANDS:
        parser.add_argument(
            flag, dest=key, action="append", default=[], metavar=metavar, help=meaning
        )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="continue from the last checkpoint in --out; add --steps to train for longer",
    )
    add_trust_code(parser)
    parser.add_argument("--skip-sft", action="store_true", help="skip the SFT warm start")
    example = "grpo.learning_rate=1e-5 or phase1.game.quarters=6"
    add_assignments(parser, "--set", f"change any other setting, such as {example}")
    return parser


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Parse a recipe's options. argparse alone would read `--rewards -carbon` as two options."""
    joined: list[str] = []
    for argument in arguments:
        if joined[-1:] == ["--rewards"] and not argument.startswith("--"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return parser.parse_args(joined)


def write_gold(arguments: list[str]) -> None:
    parser = recipe_parser("gold RECIPE")
    parser.description = (
        "Lets the teacher play distill.gold_matches matches, and stores them in --out for "
        "distillation. Repeating the command writes only what is missing."
    )
    recipe, name, options = named_recipe("gold distill_heal --out DIR", arguments, parser)
    # `gold` always continues its store, and reads no flags from an earlier run.
    options.resume = False
    request = request_from(recipe, name, options)
    if not request.out or len(request.settings.distillations) != 1:
        raise ConfigError("gold needs --out DIR, and a recipe with one distillation stage.")
    plan = make_plan(request.settings)
    with writable():
        request.out.mkdir(parents=True, exist_ok=True)
        if (request.out / "config.json").exists() or not (request.out / LOCK).exists():
            require_empty(request.out)
        directory = RunDirectory(request.out)
    with directory:
        write_gold_store(plan, directory)
        setting = shlex.quote(f"distill.gold={request.out}")
        directory.say(f"The gold store is complete. Train on it with --set {setting}")
