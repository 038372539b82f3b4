"""The options of a recipe."""

import argparse
from pathlib import Path
from typing import Any

from playtune import plugins
from playtune.cli.options import add_assignments, user_path
from playtune.cli.play import check_game
from playtune.config.defaults import LATEST
from playtune.config.profiles import PROFILES, choose_profile
from playtune.config.recipe import Recipe, load_recipe
from playtune.config.resolve import parse_assignment, resolve
from playtune.errors import BadInput
from playtune.runs.launch import check, launch
from playtune.runs.order import Order
from playtune.runs.resume import Flags, defaults_version_of, read_config, with_earlier_flags

# Each of these is short for one `--set`.
_SHORTHANDS = [
    ("--model", "model", "NAME_OR_PATH", "an instruct model, in place of the profile's"),
    ("--adapter", "adapter", "DIR", "start from this adapter, such as RUN/adapters/sft"),
    ("--data", "game.data", "FILE", "the game's data: questions, or market prices"),
    ("--seed", "seed", "N", "the training seed (default 0)"),
    ("--steps", "steps", "N", "steps of each GRPO or distillation stage"),
    ("--teacher", "distill.teacher", "MODEL", "a model, a merged export or an adapter"),
    (
        "--traces",
        "sft.traces",
        "FILE",
        "SFT traces as JSON or JSON Lines, in place of the teacher's",
    ),
    (
        "--rewards",
        "grpo.rewards",
        "LIST",
        "a,b:0.5,c.py replaces the rewards of each GRPO stage; -a,+c.py edits them",
    ),
]


def train(recipe: Recipe, name: str, arguments: list[str]) -> None:
    launch(order_from(recipe, name, parse(recipe_parser(name), arguments)))


def named_recipe(
    command: str, arguments: list[str], parser: argparse.ArgumentParser
) -> tuple[Recipe, str, argparse.Namespace]:
    """For a command that takes a recipe, and then options."""
    if not arguments or arguments[0].startswith("-"):
        if {"-h", "--help"} & set(arguments):
            parser.parse_args(["--help"])
        raise BadInput(f"Name a recipe first, as in: playtune {command}")
    options = parse(parser, arguments[1:])
    return load_recipe(arguments[0]), Path(arguments[0]).stem, options


def check_recipe(arguments: list[str]) -> None:
    if arguments and not arguments[0].startswith("-") and _is_game(arguments[0]):
        check_game(arguments)
        return
    example = "check v2_phase_all --profile smoke\nOr name a game, to try its conformance."
    recipe, name, options = named_recipe(example, arguments, recipe_parser("check RECIPE"))
    if options.resume:
        raise BadInput("A resumed run has its own preflight. Leave out either check or --resume.")
    check(order_from(recipe, name, options))


def _is_game(name: str) -> bool:
    if name in plugins.bundled("recipe"):
        return False
    return name in plugins.bundled("game") or not hasattr(plugins.load("recipe", name), "recipe")


def order_from(recipe: Recipe, name: str, options: argparse.Namespace) -> Order:
    flags, profile, why = _flags(options), options.profile, "as asked"
    if options.resume and not options.out:
        runs = sorted(Path("runs").glob("*/config.json"), key=lambda each: each.stat().st_mtime)
        latest = f" The latest is {runs[-1].parent}." if runs else ""
        raise BadInput(f"--resume needs the run's directory as --out.{latest}")
    if options.resume and (config := read_config(options.out)):
        flags = with_earlier_flags(config, flags)
        if profile == "auto":
            profile, why = config["settings"]["profile"], "as before"
    if profile == "auto":
        profile, why = choose_profile()
    version = defaults_version_of(options.out) if options.resume else LATEST
    settings = resolve(recipe, name, profile, flags, version)
    return Order(settings, flags, why, options.out, options.resume)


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
            raise BadInput(f"{flag} is given twice, and takes one path.")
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
        help="the model and sizes; auto goes by the GPU, and smoke downloads nothing",
    )
    for flag, key, metavar, meaning in _SHORTHANDS:
        parser.add_argument(
            flag, dest=key, action="append", default=[], metavar=metavar, help=meaning
        )
    parser.add_argument(
        "--resume", action="store_true", help="go on from the last checkpoint in --out"
    )
    parser.add_argument("--skip-sft", action="store_true", help="go straight to GRPO")
    example = "grpo.learning_rate=1e-5 or phase1.game.quarters=6"
    add_assignments(parser, "--set", f"any other setting, such as {example}")
    return parser


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """argparse would take the value in `--rewards -carbon` for another option."""
    joined: list[str] = []
    for argument in arguments:
        if joined[-1:] == ["--rewards"] and not argument.startswith("--"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return parser.parse_args(joined)
