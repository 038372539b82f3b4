"""The `ablate` command."""

import argparse
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from playtune.ablation.arms import (
    OWN_FLAGS,
    make_arms,
    outdated_runs,
    plan_runs,
    require_one_version,
    run_folder,
    set_aside,
)
from playtune.ablation.earlier import as_begun, begun_runs, find_folder
from playtune.ablation.statistics import Scores, compare_arms, fewest_seeds, table, write_results
from playtune.cli.options import add_assignments
from playtune.cli.train import named_recipe, recipe_parser, request_from
from playtune.config.resolve import parse_assignment, resolve
from playtune.evaluation.stored import final_scores
from playtune.jobs.queue import JOBS, LocalScheduler, Scheduler, run_all
from playtune.jobs.slurm import SlurmScheduler
from playtune.plan import make_plan
from playtune.storage.claims import held
from playtune.storage.documents import is_finished, read_summary
from playtune.storage.trust import guarding_run_code
from playtune.utils.errors import ConfigError, TrainingStopped
from playtune.utils.terminal import show

MOST_SEEDS = 100


def ablate(arguments: list[str]) -> None:
    example = "ablate v2_phase_all --leave-one-out --seeds 3"
    recipe, name, options = named_recipe(example, arguments, _parser())
    seed_count = 1 if options.seeds is None else options.seeds
    if not 1 <= seed_count <= MOST_SEEDS or (options.jobs is not None and options.jobs < 1):
        raise ConfigError(f"--seeds must be 1 to {MOST_SEEDS}, and --jobs at least 1.")
    if options.slurm and options.profile == "auto":
        raise ConfigError(
            "With --slurm, name the --profile, because this machine may differ from the nodes."
        )
    if options.sbatch and not options.slurm:
        raise ConfigError("--sbatch needs --slurm PARTITION.")
    options.resume = False  # An ablation always resumes, so the flag is ignored.
    common = request_from(recipe, name, options)
    flags = [*OWN_FLAGS, *common.flags]
    resolved = partial(resolve, recipe, name, common.settings.profile)
    arms = make_arms(options.arm, options.leave_one_out, flags, resolved)
    for names in filter(None, (list(arm.settings.given) for arm in arms)):
        raise ConfigError(
            f"Each run has a separate process, which cannot load {names[0].partition('::')[2]}. "
            "Define it in a separate file, or under that name at the top level of the recipe's "
            "file."
        )
    begun = begun_runs(out := common.out or find_folder(arms, show))
    arms, remarks = as_begun(arms, begun, resolved)
    final_games = 0
    for arm in arms:
        with guarding_run_code(list(begun) if remarks else [], options.trust_code):
            plan = make_plan(arm.settings)
        final_games = final_games or plan.settings.games_in("final")
        is_scored_alike = arm.settings.scoring_rewards == arms[0].settings.scoring_rewards
        if plan.game.is_scored_by_rewards and not is_scored_alike:
            raise ConfigError(
                "This dataset has no score, so each arm would be judged by its own rewards. Set a "
                "score, for example with --set game.score=FILE.py::FUNCTION."
            )
    # All arms play the same final games. Otherwise an arm with more steps would choose more.
    same_games = {"final_games": final_games}
    arms = [replace(arm, settings=arm.settings.model_copy(update=same_games)) for arm in arms]
    # An ablation that an older version of a game or reward has scored cannot take new runs.
    is_older = any(config["rescored"] for config in begun.values())
    seed_count = options.seeds or fewest_seeds(2 if is_older else len(arms))
    seeds = range(common.settings.seed, common.settings.seed + seed_count)
    requests = plan_runs(arms, seeds, out)
    require_one_version(requests)
    scheduler = _scheduler(options, common.settings.backend == "gpu")
    with held(out, marker=JOBS):
        show(f"playtune ablate {name}, seeds {', '.join(map(str, seeds))}, in {out}")
        show(f"Profile: {common.settings.profile} ({common.why_profile})")
        for arm in arms:
            changes = "; ".join(f"{key}={value}" for key, value in arm.flags[len(flags) :])
            show(f"  {arm.name}: {changes or 'the unchanged recipe'}")
        show("\n".join([*remarks, ""]))
        for run, reason in outdated_runs(requests).items():
            show(f"{reason} {run} starts again. The old run was moved to {set_aside(run)}")
        failures = run_all(requests, out, scheduler, show)
        outdated = outdated_runs(requests)  # A file may have been edited during the runs.
        failures |= {str(run.relative_to(out)): reason for run, reason in outdated.items()}
        results = compare_arms(
            {arm.name: _finished(out, arm.name, seeds, outdated) for arm in arms}
        )
        write_results(out, results, failures)
    show(f"\n{table(results)}\n\nSee ablation.json, .csv and .svg in {out}, and each run's report.")
    if failures:
        raise TrainingStopped(
            f"These runs failed, and the table leaves them out: {', '.join(failures)}. Repeat the "
            "command to retry them."
        )


def _scheduler(options: argparse.Namespace, on_gpus: bool) -> Scheduler:
    if not options.slurm:
        return LocalScheduler(on_gpus, options.jobs)
    extra = dict(map(parse_assignment, options.sbatch))
    return SlurmScheduler(options.slurm, on_gpus, options.jobs, extra, show)


def _finished(
    out: Path, arm: str, seeds: Sequence[int], outdated: Container[Path]
) -> dict[int, Scores]:
    scores = {}
    for seed in seeds:
        if is_finished(run := run_folder(out, arm, seed)) and run not in outdated:
            final = read_summary(run)["final"]
            shares = {name: final[name] for name in ("valid_rate", "cut_off") if name in final}
            metrics = shares | final["metrics"]
            scores[seed] = Scores(final_scores(run, final["n"]), metrics)
    return scores


def _parser() -> argparse.ArgumentParser:
    parser = recipe_parser("ablate RECIPE")
    parser.description = (
        "Trains each arm (a variant of the recipe) on several seeds, and compares each arm with "
        "the first. Repeating the command runs only what is missing."
    )
    parser.add_argument(
        "--arm",
        action="append",
        default=[],
        metavar="NAME=LIST",
        help="add an arm. LIST holds rewards as for --rewards, and settings as KEY=VALUE. "
        "NAME alone is the unchanged recipe.",
    )
    parser.add_argument(
        "--leave-one-out",
        action="store_true",
        help="train the full recipe, and for each reward an arm without it",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        metavar="N",
        help="how many seeds, counting up from --seed (default: the fewest that allow a verdict)",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="how many runs train at once (default: one per GPU, one on a CPU, all on Slurm)",
    )
    parser.add_argument(
        "--slurm", metavar="PARTITION", help="submit the runs to this Slurm partition"
    )
    add_assignments(parser, "--sbatch", "an option of sbatch, such as account=lab or time=600")
    return parser
