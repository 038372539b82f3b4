"""The models that a run builds for itself: the tiny random model, and a pruned student."""

import shutil
from pathlib import Path

from playtune.config.profiles import TINY_MODEL
from playtune.config.settings import Distill, Settings
from playtune.plan import Plan
from playtune.storage.directory import RunDirectory
from playtune.storage.endings import whole_run

OWN_MODELS = _PRUNED, _TINY = "pruned_model", "base_model"
_CALIBRATION_MATCHES = 32


def own_model(run: Path) -> Path | None:
    """Return the folder of the model that the run built and trains, if it built one."""
    return next(filter(Path.is_dir, (whole_run(run) / name for name in OWN_MODELS)), None)


def forget_models(plan: Plan, directory: RunDirectory) -> None:
    """Delete the models that an earlier attempt built, except one that was passed to --model.

    A run without a checkpoint may be resumed with any settings, so those models may be outdated.
    """
    requested = Path(plan.settings.model).resolve()
    for folder in (directory.path / name for name in OWN_MODELS):
        if folder.resolve() != requested:
            shutil.rmtree(folder, ignore_errors=True)


def with_model_in_place(plan: Plan, directory: RunDirectory) -> Settings:
    settings = with_original_in_place(plan, directory)
    if not plan.settings.prunes:
        return settings
    if not (pruned := whole_run(directory.path) / _PRUNED).exists():
        pruned = directory.path / _PRUNED
        with directory.replacing(pruned.name) as draft:
            before, after = _prune(plan, settings, draft)
        directory.say(f"Pruned from {before:,} to {after:,} weights, in {pruned}")
    return settings.model_copy(update={"model": str(pruned.resolve())})


def with_original_in_place(plan: Plan, directory: RunDirectory) -> Settings:
    """Return settings that name the unpruned model, and build the tiny model if it is needed.

    A local model gets its full path, because adapters record it. The model also becomes the teacher
    of any distillation stage that names none.
    """
    settings, model = plan.settings, Path(plan.settings.model)
    if settings.model == TINY_MODEL:
        from playtune.models.random_qwen3 import build_random_model

        if not (model := whole_run(directory.path) / _TINY).exists():
            model = directory.path / _TINY
            with directory.replacing(model.name) as draft:
                build_random_model(draft, plan.sample_texts(), thinks=bool(settings.thinking))
    name = str(model.resolve()) if model.is_dir() else settings.model
    stages = tuple(
        stage.model_copy(update={"teacher": stage.teacher or name})
        if isinstance(stage, Distill)
        else stage
        for stage in settings.stages
    )
    return settings.model_copy(update={"model": name, "stages": stages})


def _prune(plan: Plan, settings: Settings, folder: Path) -> tuple[int, int]:
    from playtune.distillation.pruning import write_pruned
    from playtune.models.published import load_chat

    chat, _ = load_chat(settings)
    texts = [
        chat.encode(
            chat.render(messages, add_generation_prompt=messages[-1]["role"] != "assistant")
        )
        for messages in plan.sample_conversations(_CALIBRATION_MATCHES)
        if messages
    ]
    return write_pruned(settings, [tokens[: settings.context] for tokens in texts], folder)
