"""The commands that use a result: `eval`, `compare`, `ask` and `report`."""

import argparse
from pathlib import Path

from jinja2 import UndefinedError

from playtune.cli.options import add_data_and_set, add_trust_code, data_and_set, user_path
from playtune.config.profiles import PROFILES, choose_profile
from playtune.config.recipe import load_recipe
from playtune.config.resolve import resolve
from playtune.evaluation.between import standings
from playtune.evaluation.table import aligned, show_interval
from playtune.games.loop import Decision
from playtune.jobs.final_games import with_final_games
from playtune.pipeline.launch import launch
from playtune.pipeline.players import players_of
from playtune.pipeline.request import RunRequest
from playtune.pipeline.targets import EvalTarget, find_target, settings_to_play, stored_settings
from playtune.plan import make_plan
from playtune.report.comparison import write_comparison
from playtune.report.page import write_report
from playtune.storage.claims import next_free, writable
from playtune.storage.trust import guarding_run_code
from playtune.utils.errors import ConfigError
from playtune.utils.terminal import show

TARGET = "a run directory, an adapter, a model's folder or name, or a served model as URL#MODEL"
_MOST_CHARACTERS = 100_000


def evaluate(arguments: list[str]) -> None:
    parser = target_parser(
        "eval",
        "Evaluates a model on the final (held-out) games, and writes a summary and a report.",
    )
    parser.add_argument("target", metavar="RUN_OR_MODEL", help=TARGET)
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="DIR",
        help="where to write the results (default runs/eval_run<N>)",
    )
    options = parser.parse_args(arguments)
    target = find_target(options.target)
    request = request_to_play(target, [target], options, options.out)
    with guarding_run_code([target.run], options.trust_code):
        launch(request)


def compare(arguments: list[str]) -> None:
    parser = target_parser(
        "compare", "Compares each run or model with the first, on the same final games."
    )
    parser.add_argument("targets", nargs="+", metavar="RUN_OR_MODEL", help=TARGET)
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="DIR",
        help="where to write the results (default runs/compare_run<N>)",
    )
    options = parser.parse_args(arguments)
    if len(targets := list(map(find_target, options.targets))) < 2:
        raise ConfigError("compare needs two or more runs or models. To evaluate one, use eval.")
    requests = [request_to_play(target, targets, options, None) for target in targets]
    first_run = next((target.run for target in targets if target.run), None)
    with guarding_run_code([first_run], options.trust_code):
        runs, out = with_final_games(targets, requests, options.out)
    names, results = [target.name for target in targets], standings(runs)
    for game, standing in results.items():
        rows = [("", "score [95% interval]", "against the first", "verdict")]
        for name, model in zip(names, standing.models, strict=True):
            lead = show_interval(model.lead) if model.lead else ""
            rows.append((name, show_interval(model.score), lead, model.verdict))
        show(f"== {game}\n" * bool(game) + f"{standing.description}:\n")
        show("\n".join([*aligned(rows), ""]))
    show(
        "This result holds for these models only. Training on other seeds gives other models, so "
        "use ablate to compare methods."
    )
    with writable():
        (out := out or next_free("compare")).mkdir(parents=True, exist_ok=True)
        show(f"See {write_comparison(out, names, [target.run for target in targets], results)}")


def request_to_play(
    target: EvalTarget, among: list[EvalTarget], options: argparse.Namespace, out: Path | None
) -> RunRequest:
    """Return a request to evaluate `target`.

    The games are those of --recipe, or else those of the first run that `among` refers to. Without
    either, they are those of v2_phase_all.
    """
    run = None if options.recipe else next((other.run for other in among if other.run), None)
    if run:
        game_settings = stored_settings(run)
        profile, why = options.profile or game_settings.profile, f"on the games of {run}"
    else:
        recipe = options.recipe or "v2_phase_all"
        profile = options.profile or choose_profile()[0]
        game_settings, why = (
            resolve(load_recipe(recipe), recipe, profile),
            f"on the games of {recipe}",
        )
    flags = data_and_set(options)
    settings = settings_to_play(target, game_settings, profile, flags)
    return RunRequest(
        settings,
        flags,
        why,
        out,
        resume=False,
        start=target.start,
        trained_in=target.run,
        loaded=target.loaded,
    )


def target_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"playtune {command}", description=description)
    parser.add_argument(
        "--recipe",
        metavar="NAME",
        help="play this recipe's game (default: the run's game, or that of v2_phase_all)",
    )
    parser.add_argument(
        "--profile",
        choices=list(PROFILES),
        help="the profile to play with (default: the run's, or one chosen to fit the GPU)",
    )
    add_data_and_set(parser, "change a setting, such as final_games=1000 or game.quarters=4")
    add_trust_code(parser)
    return parser


def ask(arguments: list[str]) -> None:
    parser = target_parser(
        "ask", "Prints a model's answer to a text, and the action that the game parses from it."
    )
    parser.add_argument("target", metavar="RUN_OR_MODEL", help=TARGET)
    parser.add_argument(
        "texts",
        nargs="+",
        metavar="TEXT",
        help="a headline or a question, in quotes. The game's system prompt is put before it.",
    )
    options = parser.parse_args(arguments)
    if not all(0 < len(text.strip()) <= _MOST_CHARACTERS for text in options.texts):
        raise ConfigError(f"Give a text of 1 to {_MOST_CHARACTERS:,} characters, in quotes.")
    target = find_target(options.target)
    # vLLM takes minutes to start, which is too long for one answer.
    options.set.insert(0, "sampler=model")
    settings = request_to_play(target, [target], options, None).settings
    with guarding_run_code([target.run], options.trust_code):
        plan = make_plan(settings)
    texts = [text.encode(errors="replace").decode() for text in options.texts]
    decisions = [Decision(plan.game.pose(text), plan.settings.seed) for text in texts]
    with players_of(plan.settings, plan.settings.eval_temperature) as [player]:
        turns = player.answer(decisions)
    for text, turn in zip(texts, turns, strict=True):
        if turn is None:
            show(f"\n> {text}\n\n[The server refused this text.]")
            continue
        show(f"\n> {text}\n\n{turn.text}{' [cut off]' * turn.truncated}")
        if action := plan.game.interpret(turn.move):
            show(f"\nAction: {action}")


def report(arguments: list[str]) -> None:
    description = "Regenerates a run's report.html. This also works while the run is training."
    parser = argparse.ArgumentParser(prog="playtune report", description=description)
    parser.add_argument("run", type=user_path, metavar="RUN", help="the run directory")
    run = parser.parse_args(arguments).run
    try:
        with writable():
            show(f"Wrote {write_report(run)}")
    except (LookupError, TypeError, UndefinedError) as error:
        raise ConfigError(f"A file of {run} has been altered ({error!r}). Restore it.") from error
