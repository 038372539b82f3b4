"""A run from start to finish: check, claim a directory, load, train, evaluate, export."""

import shutil
import time
from pathlib import Path
from typing import Any

from playtune.backends import import_stack, load_backend
from playtune.config.adapters import adapter_warning
from playtune.config.profiles import TINY_MODEL
from playtune.config.settings import Settings
from playtune.errors import PlaytuneError
from playtune.runs.directory import RunDirectory
from playtune.runs.plan import Plan, make_plan
from playtune.runs.progress import duration


def launch(settings: Settings, out: Path | None, why_profile: str) -> None:
    began = time.monotonic()
    plan = make_plan(settings)
    directory = RunDirectory(out, settings.recipe)
    directory.say(f"playtune {settings.recipe}, seed {settings.seed}, in {directory.path}")
    directory.say(f"Profile: {settings.profile} ({why_profile})")
    directory.say(f"Model: {settings.model}, LoRA rank {settings.lora_rank}")
    if settings.adapter:
        directory.say(f"Starting from the adapter {settings.adapter}")
        if warning := adapter_warning(settings):
            directory.say(warning)
    directory.write_config(settings, plan.fingerprints())

    summary: dict[str, Any] = dict(status="stopped", reason=None, verdict="no_evidence", final=None)
    try:
        _train_and_prove(plan, directory, summary)
        summary["status"] = "finished"
    except BaseException as error:
        summary["reason"] = str(error) if isinstance(error, PlaytuneError) else repr(error)
        directory.log(f"Stopped: {summary['reason']}")
        raise
    finally:
        summary["seconds"] = time.monotonic() - began
        directory.write("summary.json", summary)
        shutil.rmtree(directory.scratch, ignore_errors=True)
    directory.say(f"Finished in {duration(summary['seconds'])}. See {directory.path}/summary.json")


def _train_and_prove(plan: Plan, directory: RunDirectory, summary: dict[str, Any]) -> None:
    settings = plan.settings
    import_stack(settings, directory.scratch)
    from playtune.model.random_qwen3 import build_random_model
    from playtune.runs.run import Run

    if settings.model == TINY_MODEL:
        build_random_model(directory.path / "base_model", plan.sample_texts())
        settings = settings.model_copy(update={"model": str(directory.path / "base_model")})
    if (local := Path(settings.model)).is_dir():
        # Adapters name their model, and must find it from any working directory.
        settings = settings.model_copy(update={"model": str(local.resolve())})
    backend = load_backend(settings, directory.scratch)
    backend.say = directory.say
    directory.say(f"Backend: {backend.description}")
    Run(plan, backend, directory, summary).run()
