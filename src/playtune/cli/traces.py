"""The `traces` command, which writes a teacher's best games to a file for a warm start."""

import argparse
import shlex
from dataclasses import replace

from playtune.cli.evaluate import TARGET
from playtune.cli.options import add_data_and_set, data_and_set, user_path
from playtune.config.profiles import PROFILES, choose_profile
from playtune.config.recipe import load_recipe
from playtune.config.resolve import resolve
from playtune.evaluation.outlook import choose_final_games
from playtune.games.types import Episode
from playtune.pipeline.players import players_of
from playtune.pipeline.targets import find_target, settings_to_play
from playtune.pipeline.teaching import above_average, as_traces, best_attempts, training_seeds
from playtune.plan import make_plan
from playtune.storage.claims import writable
from playtune.utils.errors import ConfigError, TrainingStopped
from playtune.utils.files import as_json
from playtune.utils.terminal import show

_MOST_MATCHES, _MOST_TRIES = 100_000, 64


def write_traces(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    if not (0 < options.matches <= _MOST_MATCHES and 0 < options.tries <= _MOST_TRIES):
        raise ConfigError(f"Give 1 to {_MOST_MATCHES:,} --matches, and 1 to {_MOST_TRIES} --tries.")
    if (out := options.out).exists() or out.suffix != ".jsonl":
        raise ConfigError(f"--out must be a new file whose name ends in .jsonl, and {out} is not.")
    profile, flags = options.profile or choose_profile()[0], data_and_set(options)
    of_recipe = resolve(load_recipe(options.recipe), options.recipe, profile, flags)
    of_run = [
        (key, value)
        for key, value in flags
        if key.partition(".")[0] in type(of_recipe).model_fields
    ]
    settings = settings_to_play(find_target(options.teacher), of_recipe, profile, of_run)
    plan = make_plan(settings)
    if not plan.game.single:
        raise ConfigError("traces takes a single game. Write a file for each game of the mixture.")
    # The run's own plan says how many held-out games it has.
    counts = {
        "validation_games": of_recipe.validation_games,
        "final_games": choose_final_games(of_recipe, plan.game.members.values()),
    }
    plan = replace(plan, settings=plan.settings.model_copy(update=counts))
    if not (seeds := training_seeds(plan, options.matches)):
        raise ConfigError(
            "Every training match is also a held-out game. Make the game's splits differ, or "
            "declare `closed = True` in its class."
        )
    results: list[tuple[Episode | None, float]] = []
    with writable():
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch()
    try:
        with players_of(plan.settings, 1.0, plan.game.seats) as players:
            for result in best_attempts(plan, players, seeds, options.tries):
                results.append(result)
                if len(results) % 32 == 0:
                    show(f"The teacher has played {len(results):,} of {len(seeds):,} matches.")
    finally:  # The games so far may have cost money, so they are kept after a failure too.
        kept = above_average(results) if results else []
        traces = dict.fromkeys(as_json(trace) for game in kept for trace in as_traces(game))
        if traces:
            with writable():
                out.write_text("".join(f"{trace}\n" for trace in traces), encoding="utf-8")
            show(
                f"Wrote {len(traces):,} traces, from the best games of {len(kept):,} of "
                f"{len(results):,} matches. Train on them with --traces {shlex.quote(str(out))}"
            )
        else:
            out.unlink()
    if not traces:
        raise TrainingStopped(
            "The teacher played no game that was valid, complete and better than giving up. Use "
            "`eval` to read its answers. If they are cut off, raise max_answer_tokens."
        )


def _parser() -> argparse.ArgumentParser:
    description = "Lets a teacher play training matches, and writes its best games as SFT traces."
    parser = argparse.ArgumentParser(prog="playtune traces", description=description)
    parser.add_argument("recipe", metavar="RECIPE", help="a recipe or a game, by name or path")
    parser.add_argument("--teacher", required=True, metavar="MODEL", help=TARGET)
    parser.add_argument(
        "--out", required=True, type=user_path, metavar="FILE", help="a new .jsonl file"
    )
    parser.add_argument(
        "--matches",
        type=int,
        default=256,
        metavar="N",
        help="how many matches to play (default 256)",
    )
    parser.add_argument(
        "--tries", type=int, default=4, metavar="N", help="the attempts at each match (default 4)"
    )
    parser.add_argument(
        "--profile", choices=list(PROFILES), help="the profile that you will train with"
    )
    add_data_and_set(parser, "change a setting, as you will when you train")
    return parser
