"""The `ablate` command."""

import argparse
import hashlib
from collections.abc import Container, Sequence
from functools import partial
from pathlib import Path

from playtune.ablation.arms import Arm, make_arms
from playtune.ablation.outdated import outdated_runs, set_aside
from playtune.ablation.outputs import table, write_results
from playtune.ablation.sharing import SHARED, plan_runs, run_folder
from playtune.ablation.statistics import Scores, compare_arms
from playtune.cli.options import add_assignments
from playtune.cli.train import named_recipe, order_from, recipe_parser
from playtune.config.defaults import LATEST
from playtune.config.resolve import parse_assignment, resolve
from playtune.errors import BadInput, Stopped
from playtune.evaluation.stored import final_scores
from playtune.jobs.local import LocalPlaces
from playtune.jobs.queue import JOBS, Places, run_all
from playtune.jobs.slurm import SlurmPlaces
from playtune.runs.claims import held
from playtune.runs.plan import make_plan
from playtune.runs.resume import defaults_version_of, is_finished, lasting, read_stored
from playtune.runs.terminal import show

MOST_SEEDS = 100


def ablate(arguments: list[str]) -> None:
    example = "ablate v2_phase_all --leave-one-out --seeds 3"
    recipe, name, options = named_recipe(example, arguments, _parser())
    if not 1 <= options.seeds <= MOST_SEEDS or (options.jobs is not None and options.jobs < 1):
        raise BadInput(f"--seeds must be 1 to {MOST_SEEDS}, and --jobs at least 1.")
    if options.slurm and options.profile == "auto":
        raise BadInput("With --slurm, name the --profile: this machine may be unlike the nodes.")
    if options.sbatch and not options.slurm:
        raise BadInput("--sbatch needs --slurm PARTITION.")
    options.resume = False  # an ablation always does
    common = order_from(recipe, name, options)
    flags = [("export", False), *common.flags]
    # One that an earlier release began goes on with that release's defaults, new seeds too.
    for version in range(1, LATEST + 1):
        resolved = partial(resolve, recipe, name, common.settings.profile, defaults_version=version)
        arms = make_arms(options.arm, options.leave_one_out, flags, resolved)
        out = common.out or Path("runs", f"{name}_ablation_{_identity(arms)}")
        if version in _defaults_versions(out):
            break
    for arm in arms:
        make_plan(arm.settings)  # for its errors
    seeds = range(common.settings.seed, common.settings.seed + options.seeds)
    orders = plan_runs(arms, seeds, out)
    places = _places(options, common.settings.backend == "gpu")
    with held(out, marker=JOBS):
        show(f"playtune ablate {name}, seeds {', '.join(map(str, seeds))}, in {out}")
        show(f"Profile: {common.settings.profile} ({common.why_profile})")
        for arm in arms:
            own = "; ".join(f"{key}={value}" for key, value in arm.flags[len(flags) :])
            show(f"  {arm.name}: {own or 'the recipe as it is'}")
        show("")
        for run, reason in outdated_runs(orders).items():
            show(f"{reason} {run} starts again; the old one is now {set_aside(run)}")
        failures = run_all(orders, out, places, show)
        outdated = outdated_runs(orders)  # a file may have been edited meanwhile
        failures |= {str(run.relative_to(out)): reason for run, reason in outdated.items()}
        results = compare_arms(
            {arm.name: _finished(out, arm.name, seeds, outdated) for arm in arms}
        )
        write_results(out, results, failures)
    show(f"\n{table(results)}\n\nSee ablation.json, .csv and .svg in {out}, and each run's report.")
    if failures:
        raise Stopped(
            f"These runs failed, and the table leaves them out: {', '.join(failures)}. "
            "The same command tries them again."
        )


def _places(options: argparse.Namespace, on_gpus: bool) -> Places:
    if not options.slurm:
        return LocalPlaces(on_gpus, options.jobs)
    extra = dict(map(parse_assignment, options.sbatch))
    return SlurmPlaces(options.slurm, on_gpus, options.jobs, extra, show)


def _identity(arms: Sequence[Arm]) -> str:
    """So that the same command finds its directory again, also with more seeds."""
    parts = [(arm.name, lasting(arm.settings)) for arm in arms]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:6]


def _defaults_versions(out: Path) -> set[int]:
    runs = [*out.glob("*/seed*/"), *out.glob(f"{SHARED}/*/seed*/")]
    return set(map(defaults_version_of, runs))


def _finished(
    out: Path, arm: str, seeds: Sequence[int], outdated: Container[Path]
) -> dict[int, Scores]:
    found = {}
    for seed in seeds:
        if is_finished(run := run_folder(out, arm, seed)) and run not in outdated:
            final = (read_stored(run, "summary.json") or {})["final"]
            metrics = {"valid_rate": final["valid_rate"], **final["metrics"]}
            found[seed] = Scores(final_scores(run, final["n"]), metrics)
    return found


def _parser() -> argparse.ArgumentParser:
    parser = recipe_parser("ablate RECIPE")
    parser.description = (
        "Trains each arm on each seed, and compares each with the first. "
        "The same command again does only what is missing."
    )
    parser.add_argument(
        "--arm",
        action="append",
        default=[],
        metavar="NAME=LIST",
        help="rewards as for --rewards, and settings as KEY=VALUE; a name alone changes nothing",
    )
    parser.add_argument(
        "--leave-one-out", action="store_true", help="the recipe, and an arm without each reward"
    )
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="from --seed (default 3)")
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="runs at once (default: one a GPU, one on a CPU, all on Slurm)",
    )
    parser.add_argument("--slurm", metavar="PARTITION", help="send the runs to a cluster")
    add_assignments(parser, "--sbatch", "an option of sbatch, such as account=lab or time=600")
    return parser
