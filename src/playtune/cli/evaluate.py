"""The `eval` and `compare` commands."""

import argparse
from dataclasses import replace
from pathlib import Path

from playtune.ablation.statistics import differences, verdict_of
from playtune.cli.options import add_data_and_set, data_and_set, user_path
from playtune.config.profiles import PROFILES, choose_profile
from playtune.config.recipe import load_recipe
from playtune.config.resolve import resolve
from playtune.errors import BadInput, Stopped
from playtune.evaluation.exam import exam
from playtune.evaluation.intervals import interval
from playtune.evaluation.stored import final_scores
from playtune.evaluation.table import aligned, show_interval
from playtune.jobs.local import LocalPlaces
from playtune.jobs.queue import JOBS, run_all
from playtune.runs.claims import held, next_free, require_empty
from playtune.runs.launch import launch
from playtune.runs.order import Order
from playtune.runs.plan import make_plan
from playtune.runs.resume import files_not_among, flat, read_stored, require_config
from playtune.runs.subjects import Subject, find_subject, settings_to_play, stored_settings
from playtune.runs.terminal import show

SUBJECT = "a run directory, an adapter, or a model's folder or name"


def evaluate(arguments: list[str]) -> None:
    parser = subject_parser("eval", "Plays the final games, and writes a summary and a report.")
    parser.add_argument("subject", metavar="RUN_OR_MODEL", help=SUBJECT)
    parser.add_argument("--out", type=user_path, metavar="DIR", help="default runs/eval_run<N>")
    options = parser.parse_args(arguments)
    subject = find_subject(options.subject)
    launch(order_to_play(subject, [subject], options, options.out))


def compare(arguments: list[str]) -> None:
    parser = subject_parser("compare", "Compares each with the first, game by game.")
    parser.add_argument("subjects", nargs="+", metavar="RUN_OR_MODEL", help=SUBJECT)
    parser.add_argument(
        "--out", type=user_path, metavar="DIR", help="for games that have to be played first"
    )
    options = parser.parse_args(arguments)
    if len(subjects := list(map(find_subject, options.subjects))) < 2:
        raise BadInput("compare needs two or more. For one, use eval.")
    orders = [order_to_play(each, subjects, options, None) for each in subjects]
    runs = _played(subjects, orders, options.out)
    first, *others = (final_scores(run, orders[0].settings.final_games) for run in runs)
    rows = [("", "score [95% interval]", "against the first", "verdict")]
    rows.append((subjects[0].name, show_interval(interval(first.items())), "", ""))
    for subject, own in zip(subjects[1:], others, strict=True):
        lead = interval(differences(own, first).items(), 0.05 / len(others))
        shown = show_interval(interval(own.items())), show_interval(lead), verdict_of(lead)
        rows.append((subject.name, *shown))
    show(f"On the same {orders[0].settings.final_games} games, {len(first)} independent:\n")
    show("\n".join(aligned(rows)))
    show("\nThis compares these models. Training on other seeds would give others: see ablate.")


def _played(subjects: list[Subject], orders: list[Order], out: Path | None) -> list[Path]:
    """Where each one's final games are. Those that are missing are played."""
    pairs = zip(subjects, orders, strict=True)
    runs = [subject.run if _has_played(subject, order) else None for subject, order in pairs]
    if None in runs:
        if out and out.exists():
            require_empty(out)
        with held(out := out or next_free("compare"), marker=JOBS):
            missing = [
                replace(order, out=out / str(index + 1))
                for index, order in enumerate(orders)
                if not runs[index]
            ]
            show(f"Playing the final games, in {out}")
            places = LocalPlaces(orders[0].settings.backend == "gpu", None)
            if failures := run_all(missing, out, places, show):
                raise Stopped(f"Not all could play: {next(iter(failures.values()))}")
    return [run or Path(str(out), str(index + 1)) for index, run in enumerate(runs)]


def _has_played(subject: Subject, order: Order) -> bool:
    """The same games, of a game whose files are as they were."""
    files = make_plan(order.settings).fingerprints(with_weights=False)
    if not subject.run or not subject.is_whole_run:
        return False
    own, summary = stored_settings(subject.run), read_stored(subject.run, "summary.json") or {}
    is_unchanged = not files_not_among(files, require_config(subject.run)["fingerprints"])
    then, now = (dict(flat(each.model_dump())) for each in (own, order.settings))
    is_as_asked = all(
        then.get(key) == now.get(key)
        for key in (*dict(order.flags), "context", "max_answer_tokens")
    )
    is_same_exam = exam(own) == exam(order.settings)
    return bool(summary.get("final")) and is_same_exam and is_unchanged and is_as_asked


def order_to_play(
    subject: Subject, among: list[Subject], options: argparse.Namespace, out: Path | None
) -> Order:
    """On the games of --recipe, or else of the first that belongs to a run."""
    run = None if options.recipe else next((each.run for each in among if each.run), None)
    if run:
        like = stored_settings(run)
        profile, why = options.profile or like.profile, f"on the games of {run}"
    else:
        recipe = options.recipe or "v2_phase_all"
        profile = options.profile or choose_profile()[0]
        like, why = resolve(load_recipe(recipe), recipe, profile), f"on the games of {recipe}"
    flags = data_and_set(options)
    settings = settings_to_play(subject, like, profile, flags)
    return Order(settings, flags, why, out, resume=False, start=subject.start)


def subject_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"playtune {command}", description=description)
    parser.add_argument(
        "--recipe", metavar="NAME", help="whose game to play (default: the run's, or v2_phase_all)"
    )
    parser.add_argument(
        "--profile", choices=list(PROFILES), help="default: the run's, or by the GPU"
    )
    add_data_and_set(parser, "a setting, such as final_games=1000 or game.quarters=4")
    return parser
