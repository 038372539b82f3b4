"""The `export` command."""

import argparse

from playtune.backends import import_stack, load_backend
from playtune.checks.findings import Findings
from playtune.cli.train import user_path
from playtune.config.settings import Settings
from playtune.errors import BadInput
from playtune.games.loading import load_guarded_game
from playtune.runs.directory import RunDirectory
from playtune.runs.models import with_model_in_place
from playtune.runs.plan import Plan
from playtune.runs.resume import read_stored


def export_run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="playtune export", description="Writes and verifies a run's final_merged/ again."
    )
    parser.add_argument("run", type=user_path, metavar="RUN", help="the run directory")
    parser.add_argument("--precision", choices=["16bit", "fp32"], help="default: the run's own")
    options = parser.parse_args(arguments)
    if not (config := read_stored(options.run, "config.json")):
        raise BadInput(f"{options.run} has no config.json. Pass a run directory.")
    precision = {"export_precision": options.precision} if options.precision else {}
    settings = Settings(**config["settings"] | precision | {"adapter": None, "sampler": "model"})
    game = load_guarded_game(settings.game_file, settings.game, settings.code_timeout)
    with RunDirectory.claim(options.run, settings.recipe, resume=True) as directory:
        _export(Plan(settings, game, []), directory)


def _export(plan: Plan, directory: RunDirectory) -> None:
    import_stack(plan.settings, directory.scratch)
    from playtune.runs.checkpoints import load_checkpoint
    from playtune.runs.export import export

    if not (state := load_checkpoint(directory)) or (not state.steps and not state.stage):
        raise BadInput(
            f"{directory.path} stopped before its first step, and has nothing to export."
        )
    settings = with_model_in_place(plan, directory)
    is_best = settings.final_adapter == "best" and "best" in state.snapshots
    directory.say(f"Exporting the {'best' if is_best else 'last'} adapter of {state.steps} steps")
    backend = load_backend(settings, directory.scratch)
    backend.restore(state.snapshots["best"] if is_best else state.weights)
    start, findings = (
        state.snapshots.get("start", state.weights),
        Findings(settings.checks, directory.say),
    )
    result = export(backend, plan.game, start, directory, findings)
    if summary := read_stored(directory.path, "summary.json"):
        directory.write("summary.json", summary | {"export": result})
