"""The `export` command."""

import argparse

from playtune.backends import import_stack, load_backend
from playtune.checks.findings import Findings
from playtune.cli.options import user_path
from playtune.errors import BadInput
from playtune.games.loading import load_guarded_game
from playtune.runs.directory import RunDirectory
from playtune.runs.models import with_model_in_place
from playtune.runs.plan import Plan
from playtune.runs.resume import read_stored
from playtune.runs.subjects import stored_settings


def export_run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="playtune export", description="Writes and verifies a run's final_merged/ again."
    )
    parser.add_argument("run", type=user_path, metavar="RUN", help="the run directory")
    parser.add_argument("--precision", choices=["16bit", "fp32"], help="default: the run's own")
    options = parser.parse_args(arguments)
    precision = {"export_precision": options.precision} if options.precision else {}
    changes = precision | {"adapter": None, "sampler": "model"}
    settings = stored_settings(options.run).model_copy(update=changes)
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
    which, weights, _ = state.chosen(settings)
    directory.say(f"Exporting the {which} adapter of {state.steps} steps")
    backend = load_backend(settings, directory.scratch)
    backend.restore(weights)
    result = export(backend, plan, state, directory, Findings(settings.checks, directory.say))
    if summary := read_stored(directory.path, "summary.json"):
        directory.write("summary.json", summary | {"export": result})
