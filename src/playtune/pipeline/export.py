"""Writes the merged model, and keeps it only if it reloads with the training in it."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from playtune.checks import reloading
from playtune.checks.findings import Findings
from playtune.games.loop import Decision
from playtune.games.types import Game
from playtune.models.backends.base import Backend, Weights, adapter_distance
from playtune.models.samples import Ids
from playtune.report.page import model_card
from playtune.storage.checkpoints import State
from playtune.storage.directory import RunDirectory, Selection
from playtune.training.plan import Plan
from playtune.utils.files import write_whole

_EXAMPLES, _ANSWER_TOKENS = 2, 32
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
    result: dict[str, Any] = {"precision": backend.settings.export_precision, "distances": None}
    with directory.replacing(selection.folder) as draft:
        backend.export(draft)
        write_whole(draft / "README.md", model_card(plan.settings, state.results, selection))
        if findings.wants("export"):
            with findings.stopwatch.part("export"):
                found = _measure(backend, plan.game, state.start, draft, directory.scratch)
            result["distances"] = _judge(found, backend, directory, findings, selection)
    directory.say(f"The merged model is in {directory.path / selection.folder}")
    return result


def _measure(
    backend: Backend, game: Game, start: Weights, merged: Path, scratch: Path
) -> dict[str, Any]:
    limit = min(_ANSWER_TOKENS, backend.settings.max_answer_tokens)
    with backend.player(0.0, max_tokens=limit) as player:
        openings = [game.match("train", seed).begin().observations for seed in range(_EXAMPLES)]
        turns = player.answer([Decision(next(iter(each.values())), 0) for each in openings])
    final = backend.snapshot()
    adapters = {"final": final}
    if (
        backend.settings.has_lora
        and adapter_distance(start, final)
        and adapter_distance(start, backend.base_weights)
    ):
        adapters["start"] = start
    for name, weights in adapters.items():
        backend.save_adapter(scratch / name, weights)
    pad = backend.chat.tokenizer.pad_token_id  # Unsloth zeroes its embedding, in the export too
    job: dict[str, Any] = {
        "merged": str(merged),
        "base": backend.export_source(),
        "adapters": {name: str(scratch / name) for name in adapters},
        "examples": [(turn.prompt_ids, _up_to(pad, turn.answer_ids)) for turn in turns if turn],
        "device": backend.model.device.type,
    }
    if backend.settings.backend == "cpu":
        return reloading.distances(**job)
    backend.release_memory()
    found = _in_another_process(job, scratch / "reloading.json")
    if "unverified" in found and job["device"] != "cpu":  # this process may have the card to itself
        return _in_another_process(job | {"device": "cpu"}, scratch / "reloading.json")
    return found


def _up_to(last: int | None, ids: Ids) -> Ids:
    return ids[: ids.index(last) + 1] if last in ids else ids


def _in_another_process(job: dict[str, Any], file: Path) -> dict[str, Any]:
    file.write_text(json.dumps(job))
    command = [sys.executable, "-P", reloading.__file__, str(file)]
    if status := subprocess.run(command, check=False).returncode:
        return {"unverified": f"the process that loads it ended with status {status}"}
    found: dict[str, Any] = json.loads(file.read_text())
    return found


def _judge(
    found: dict[str, Any],
    backend: Backend,
    directory: RunDirectory,
    findings: Findings,
    selection: Selection,
) -> dict[str, float] | None:
    if "broken" in found:
        findings.report(
            "export",
            f"The merged model does not load ({found['broken']}). The adapters are sound: "
            "use one of those, and run doctor.",
        )
        return None
    if "unverified" in found:
        findings.warn("export", f"The merged model could not be verified: {found['unverified']}.")
        return None
    merged, base = found["merged"], found["base"]
    seen = f"its predictions are {merged:.2g} from the adapter's, and the base model's {base:.2g}"
    is_rounded = backend.settings.export_precision == "16bit"
    command = f"playtune export {directory.quoted}{selection.flags} --precision fp32"
    fix = f"Use the adapter, or run: {command}"
    if not base:
        directory.say("The adapter changes nothing, so the merged model is the base model.")
    elif not merged < _LARGEST_SHARE * base:
        is_erased = is_rounded and merged < _LARGEST_ROUNDING
        findings.report(
            "export",
            f"Rounding to 16 bits erased the training from the merged model: {seen}. {fix}"
            if is_erased
            else f"The merged model is not the trained one: {seen}. Use the adapter; run doctor.",
        )
    elif is_rounded and merged > _LARGEST_SHARE * found.get("start", base):
        findings.warn(
            "export",
            f"Rounding to 16 bits moved the merged model's predictions by {merged:.2g}, and all "
            f"the training since the start by only {found['start']:.2g}. {fix}",
        )
    else:
        directory.say(f"Reloaded the merged model: {seen}.")
    return found
