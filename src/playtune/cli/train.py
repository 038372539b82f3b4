"""The options of a recipe."""

import argparse
import os
from pathlib import Path
from typing import Any

from playtune.config.profiles import PROFILES, choose_profile
from playtune.config.recipe import Recipe
from playtune.config.resolve import parse_assignment, resolve
from playtune.errors import BadInput
from playtune.runs.launch import launch

# Each of these is short for one `--set`.
_SHORTHANDS = [
    ("--model", "model", "NAME_OR_PATH", "an instruct model, in place of the profile's"),
    ("--adapter", "adapter", "DIR", "start from this adapter, such as RUN/adapters/sft"),
    ("--seed", "seed", "N", "the training seed (default 0)"),
    ("--steps", "grpo.steps", "N", "steps of each GRPO stage"),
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
    options = _parser(name).parse_args(_join_signed_rewards(arguments))
    flags: list[tuple[str, Any]] = [
        (key, value) for _, key, _, _ in _SHORTHANDS for value in vars(options)[key]
    ]
    for flag, key in (("--traces", "sft.traces"), ("--adapter", "adapter")):
        if len(vars(options)[key]) > 1:
            raise BadInput(f"{flag} is given twice, and takes one path.")
    if options.skip_sft:
        flags.append(("sft.steps", 0))
    flags += map(parse_assignment, options.set)
    profile, why = choose_profile() if options.profile == "auto" else (options.profile, "as asked")
    launch(resolve(recipe, name, profile, flags), options.out, why)


def _parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"playtune {name}", allow_abbrev=False)
    parser.add_argument(
        "--out", type=_path, metavar="DIR", help="the run directory (default runs/<recipe>_run<N>)"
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
    parser.add_argument("--skip-sft", action="store_true", help="go straight to GRPO")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any other setting, such as grpo.learning_rate=1e-5 or phase1.game.quarters=6",
    )
    return parser


def _join_signed_rewards(arguments: list[str]) -> list[str]:
    """argparse would take the value in `--rewards -carbon` for another option."""
    joined: list[str] = []
    for argument in arguments:
        if joined[-1:] == ["--rewards"] and not argument.startswith("--"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))
