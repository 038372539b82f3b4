"""Writes the merged model, and keeps it only if it is the model that was judged."""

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

# An erased adapter leaves the export about as far away as the base, on either side by chance.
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
    """Returns its entry in summary.json."""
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
        found = write(draft, precision := wanted_precision.replace("auto", "16bit"))
        if wanted_precision == "auto" and (loss := _lost_in_16_bits(found, backend)):
            directory.say(f"{loss}, so the export is written in fp32, at twice the size.")
            shutil.rmtree(draft)
            draft.mkdir()
            found = write(draft, precision := "fp32")
        _judge(found, precision, directory, findings, selection)
        result = {
            "precision": precision,
            "distances": found.distances,
            "answers": {name: found.answers[name] for name in ("same", "tied", "different")},
            "final": None,
        }
        is_another_model = plan.settings.is_4bit or found.answers["different"]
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
    """Return prompts for a run that has stored no games. The final ones stay unseen."""
    members = game.members.values()
    prompts = (prompt for own in members for prompt in own.openings("validation", MOST_PROMPTS))
    return list({repr(messages): messages for messages in prompts}.values())


def _lost_in_16_bits(found: ExportComparison, backend: Backend) -> str | None:
    """Say what a 16-bit export has lost that an fp32 one would keep."""
    if found.fault or not found.distances:
        return None
    if found.loses_training:
        return _rounding(found)
    # A model that was judged in 16 bits has roundings of its own, which fp32 does not repeat.
    changed = found.answers.total() - found.answers["same"]
    if changed and backend.spec.judged_precision == "fp32":
        return f"Rounding to 16 bits changed {changed} of {found.answers.total()} answers"
    return None


def _rounding(found: ExportComparison) -> str:
    assert found.distances
    return (
        f"Rounding to 16 bits moved the predictions by {found.distances['merged']:.2g}, and the "
        f"training since the start moved them by {found.trained:.2g}"
    )


def _judge(
    found: ExportComparison,
    precision: str,
    directory: RunDirectory,
    findings: Findings,
    selection: Selection,
) -> None:
    if found.fault:
        cure = "The adapters are sound: use one of those, and run doctor."
        findings.report("export", f"The merged model {found.fault}. {cure}")
    elif found.unverified:
        findings.warn("export", f"The merged model could not be verified: {found.unverified}.")
    if found.fault or not found.distances:
        return
    merged, base = found.distances["merged"], found.distances["base"]
    seen = f"its predictions are {merged:.2g} from the adapter's, and the base model's {base:.2g}"
    command = f"playtune export {directory.quoted}{selection.flags} --precision fp32"
    fix = f"Use the adapter, or run: {command}"
    if not base:
        directory.say("The adapter changes nothing, so the merged model is the base model.")
    elif not merged < _LARGEST_SHARE * base:
        findings.report(
            "export",
            f"Rounding to 16 bits erased the training from the merged model: {seen}. {fix}"
            if precision == "16bit" and merged < _LARGEST_ROUNDING
            else f"The merged model is not the trained one: {seen}. Use the adapter; run doctor.",
        )
    elif precision == "16bit" and found.loses_training:
        findings.warn("export", f"{_rounding(found)}. {fix}")
    else:
        directory.say(f"Reloaded the merged model: {seen}.")
    same, tied = found.answers["same"], found.answers["tied"]
    ties = f", and {tied} more differ only from a near tie between two tokens" * bool(tied)
    directory.say(f"Plain transformers repeats {same} of {found.answers.total()} answers{ties}.")
