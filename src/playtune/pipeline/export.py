"""Writes the merged model, and checks that it matches the model that was evaluated."""

import shutil
from pathlib import Path
from typing import Any

from playtune.checks.export import MOST_PROMPTS, ExportCheck, ExportComparison
from playtune.checks.findings import Findings
from playtune.evaluation.stored import judged_prompts
from playtune.games.loaded import LoadedGame
from playtune.games.tools import described_in
from playtune.games.types import Messages
from playtune.models.backends.base import Backend
from playtune.models.serving import write_serving_files
from playtune.pipeline.export_eval import measure_export
from playtune.plan import Plan
from playtune.report.card import model_card
from playtune.storage.checkpoints import State
from playtune.storage.directory import RunDirectory, Selection
from playtune.utils.files import write_whole

# The export must be nearer to the adapter than this share of the base model's distance. If rounding
# erases the adapter, the export is about as far away as the base model, and may be a little nearer
# by chance.
_LARGEST_SHARE = 0.5
_LARGEST_ROUNDING = 0.1


def export(
    backend: Backend,
    plan: Plan,
    state: State,
    directory: RunDirectory,
    findings: Findings,
    selection: Selection,
) -> dict[str, Any]:
    """Write and verify the merged model, and return its entry for summary.json."""
    wanted_precision, timed = plan.settings.export_precision, findings.stopwatch.part
    prompts = judged_prompts(directory.path) or _validation_prompts(plan.game)
    has_tools = any(map(described_in, prompts))
    with timed("export"):
        wanted = findings.wants("export")
        spread = prompts[:: -(-len(prompts) // MOST_PROMPTS)]
        check = ExportCheck(backend, spread, state.start, directory.scratch) if wanted else None

    def write(folder: Path, precision: str) -> ExportComparison:
        backend.export(folder, precision)
        write_serving_files(folder, backend.chat, backend.spec, has_tools)
        with timed("export"):
            return check.compare(folder, precision) if check else ExportComparison()

    with directory.replacing(selection.folder) as draft:
        comparison = write(draft, precision := wanted_precision.replace("auto", "16bit"))
        if wanted_precision == "auto" and (loss := _lost_in_16_bits(comparison, backend)):
            directory.say(f"{loss}, so the export is written in fp32, at twice the size.")
            shutil.rmtree(draft)
            draft.mkdir()
            comparison = write(draft, precision := "fp32")
        _judge(comparison, precision, directory, findings, selection)
        result = {
            "precision": precision,
            "distances": comparison.distances,
            "answers": {name: comparison.answers[name] for name in ("same", "tied", "different")},
            "final": None,
        }
        is_another_model = plan.settings.is_4bit or comparison.answers["different"]
        if is_another_model and not selection.stage and state.results.get("final"):
            with timed("export"):
                result["final"] = measure_export(
                    draft, backend, plan, state, selection.seat, directory, findings
                )
        card = model_card(plan.settings, state.results | {"export": result}, selection, prompts)
        write_whole(draft / "README.md", card)
    directory.say(f"The merged model is in {directory.path / selection.folder}")
    return result


def _validation_prompts(game: LoadedGame) -> list[Messages]:
    """Return validation prompts for a run that has stored no games, so final games stay unseen."""
    members = game.members.values()
    prompts = (
        prompt for member in members for prompt in member.openings("validation", MOST_PROMPTS)
    )
    return list({repr(messages): messages for messages in prompts}.values())


def _lost_in_16_bits(comparison: ExportComparison, backend: Backend) -> str | None:
    """Describe what a 16-bit export has lost that an fp32 export would keep, or return None."""
    if comparison.fault or not comparison.distances:
        return None
    if comparison.loses_training:
        return _rounding(comparison)
    # A model that was evaluated in 16 bits has its own rounding errors, which fp32 would not
    # reproduce.
    changed = comparison.answers.total() - comparison.answers["same"]
    if changed and backend.spec.judged_precision == "fp32":
        return f"Rounding to 16 bits changed {changed} of {comparison.answers.total()} answers"
    return None


def _rounding(comparison: ExportComparison) -> str:
    assert comparison.distances
    return (
        f"Rounding to 16 bits moved the predictions by {comparison.distances['merged']:.2g}, and "
        f"the training since the start moved them by {comparison.trained:.2g}"
    )


def _judge(
    comparison: ExportComparison,
    precision: str,
    directory: RunDirectory,
    findings: Findings,
    selection: Selection,
) -> None:
    if comparison.fault:
        advice = "The adapters are not affected. Use one of them, and run doctor."
        findings.report("export", f"The merged model {comparison.fault}. {advice}")
    elif comparison.unverified:
        findings.warn("export", f"The merged model could not be verified: {comparison.unverified}.")
    if comparison.fault or not comparison.distances:
        return
    merged, base = comparison.distances["merged"], comparison.distances["base"]
    distances = (
        f"its predictions differ from the adapter's by {merged:.2g}, and the base model's differ "
        f"by {base:.2g}"
    )
    command = f"playtune export {directory.quoted}{selection.flags} --precision fp32"
    fix = f"Use the adapter, or run: {command}"
    if not base:
        directory.say("The adapter changes nothing, so the merged model is the base model.")
    elif not merged < _LARGEST_SHARE * base:
        findings.report(
            "export",
            f"Rounding to 16 bits erased the training from the merged model: {distances}. {fix}"
            if precision == "16bit" and merged < _LARGEST_ROUNDING
            else (
                f"The merged model is not the trained one: {distances}. Use the adapter, and run "
                "doctor."
            ),
        )
    elif precision == "16bit" and comparison.loses_training:
        findings.warn("export", f"{_rounding(comparison)}. {fix}")
    else:
        directory.say(f"Reloaded the merged model: {distances}.")
    same, tied = comparison.answers["same"], comparison.answers["tied"]
    ties = f", and {tied} more differ only after a near tie between two tokens" * bool(tied)
    directory.say(
        f"Plain transformers repeats {same} of {comparison.answers.total()} answers{ties}."
    )
