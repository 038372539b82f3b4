"""Derives and checks settings from an adapter or a teacher on disk."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from playtune.config.chat_template import template_in
from playtune.config.settings import Distill, Settings
from playtune.utils.errors import ConfigError

MERGE_IT = (
    "Merge it into its model with PEFT's merge_and_unload(), save the result with its tokenizer, "
    "and pass that folder to --model in place of the adapter."
)
# These PEFT options only describe an adapter, say which weights it has, or mattered during its
# training. If any other option is switched on, the adapter is not plain LoRA.
_PLAIN_OPTIONS = {
    *("base_model_name_or_path", "revision", "task_type", "peft_version", "auto_mapping"),
    *("r", "lora_alpha", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "lora_dropout", "inference_mode", "eva_config", "ensure_weight_tying"),
    *("qalora_group_size", "megatron_core", "runtime_config"),
}
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Other initialisations, such as PiSSA, also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_UNMERGEABLE = (
    "num_virtual_tokens",
    "alora_invocation_tokens",
    "arrow_config",
    "adapter_len",
    "lora_bias",
)


def adapter_settings(settings: Settings, asked: Collection[str]) -> dict[str, Any]:
    """Return the settings that the adapter implies: its model, chat template, rank and alpha.

    `asked` holds the settings that the user has set. The user may override the model and the
    template, and the result then leaves them out. A different rank or alpha raises ConfigError.
    """
    folder = Path(str(settings.adapter))
    try:
        _require_plain_lora(folder, config := _read(folder / "adapter_config.json"))
        shape = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"]}
        model = {} if "model" in asked else {"model": config["base_model_name_or_path"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        inside = ", ".join(map(str, sorted(folder.glob("adapters/*"))))
        fix = f"Pass one of {inside}." if inside else "Pass a folder such as RUN/adapters/sft."
        raise ConfigError(
            f"{folder} has no readable adapter_config.json of a LoRA adapter. {fix}"
        ) from error
    for key, value in shape.items():
        if key in asked and getattr(settings, key) != value:
            raise ConfigError(f"{folder} was trained with {key}={value}. Leave that setting out.")
    template = None if "chat_template" in asked else template_in(folder)
    return shape | model | ({"chat_template": template} if template else {})


def _require_plain_lora(folder: Path, config: dict[str, Any]) -> None:
    for key in filter(config.get, _UNMERGEABLE):
        raise ConfigError(
            f"{folder} is not plain LoRA, since it has {key}. PEFT cannot merge most such "
            "adapters. Start from the model without the adapter."
        )
    if config.get("lora_alpha", 0) % 1:
        raise ConfigError(f"{folder} has a lora_alpha that is not an integer. {MERGE_IT}")
    for key, value in sorted(config.items(), key=lambda option: option[0] != "peft_type"):
        if value and key not in _PLAIN_OPTIONS and value not in _PLAIN_VALUES.get(key, ()):
            raise ConfigError(
                f"{folder} is not plain LoRA, since it has {key}={value!r:.100}. {MERGE_IT}"
            )


def require_frozen_to_fit(settings: Settings) -> None:
    """Check that the `frozen` opponent's weights can be swapped into the learner's adapter."""
    if settings.distillations or not settings.has_lora:
        raise ConfigError(
            "The setting frozen works only in a LoRA run of SFT and GRPO. Leave it out."
        )
    if not shares_the_model(settings, frozen := with_adapter(settings, settings.frozen)):
        raise ConfigError(
            f"{settings.frozen} must have the same model, rank and alpha as the learner. Pass "
            f"--model {frozen.model} --set lora_rank={frozen.lora_rank} --set "
            f"lora_alpha={frozen.lora_alpha}."
        )


def is_missing_folder(name: str) -> bool:
    """Return whether `name` looks like a local path, not a hub name, but is not a folder."""
    path = Path(name).expanduser()
    return not path.is_dir() and (path.exists() or name.startswith((".", "/", "~", "runs/")))


def adapter_warning(settings: Settings) -> str | None:
    """Return a warning if the adapter was trained with other game options.

    Such an adapter, as from another profile, has learned other prompts and would seem to play
    badly.
    """
    try:
        run = Path(str(settings.adapter)).resolve().parents[1]
        trained = _read(run / "config.json")["settings"]
        if trained["game"] == json.loads(json.dumps(settings.game)):
            return None
        return (
            f"Warning: the adapter was trained under the profile {trained['profile']} with the "
            f"game options {trained['game']}, but this run has {settings.game}."
        )
    except (OSError, ValueError, LookupError, TypeError):
        return None  # The adapter is not from a run directory.


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))


def teacher_settings(student: Settings, stage: Distill) -> Settings:
    """Return the settings that load the teacher. A rank of 0 means that it has no adapter."""
    assert stage.teacher
    if Path(stage.teacher, "adapter_config.json").is_file():
        if student.full_training and student.backend == "gpu":
            raise ConfigError(
                "Unsloth cannot load a teacher's adapter during full_training. Pass the teacher's "
                "merged export to --teacher."
            )
        return with_adapter(student, stage.teacher)
    if adapters := sorted(map(str, Path(stage.teacher).glob("adapters/*"))):
        raise ConfigError(
            f"{stage.teacher} is a run directory, not an adapter. "
            f"Pass one of {', '.join(adapters)} to --teacher."
        )
    if is_missing_folder(stage.teacher):
        raise ConfigError(
            f"There is no teacher at {stage.teacher}. Pass a folder or a model's name."
        )
    return whole_model(student, stage.teacher)


def whole_model(settings: Settings, model: str) -> Settings:
    """Return the settings that load another model, with its own template and no adapter."""
    plain = {"model": model, "adapter": None, "lora_rank": 0, "chat_template": None}
    return settings.model_copy(update=plain)


def with_adapter(settings: Settings, folder: str | None) -> Settings:
    """Return the settings that load another adapter, on its own model and with its own template."""
    changes = {"adapter": folder, "full_training": False, "chat_template": None}
    changed = settings.model_copy(update=changes)
    return changed.model_copy(update=adapter_settings(changed, asked=()))


def shares_the_model(student: Settings, teacher: Settings) -> bool:
    """Return whether the teacher can run on the student's model, by swapping adapter weights."""
    fits = (teacher.lora_rank, teacher.lora_alpha) == (student.lora_rank, student.lora_alpha)
    return (
        _is_same_model(student, teacher)
        and not student.full_training
        and (fits or not teacher.adapter)
    )


def teachers_shape(student: Settings) -> dict[str, int]:
    """Return the rank and alpha of a teacher's adapter on the student's model, if there is one.

    A student with the same rank and alpha can share one copy of the model with that teacher.
    """
    for stage in student.distillations:
        teacher = teacher_settings(student, stage) if stage.teacher else None
        if teacher and teacher.adapter and _is_same_model(student, teacher):
            return {"lora_rank": teacher.lora_rank, "lora_alpha": teacher.lora_alpha}
    return {}


def _is_same_model(student: Settings, teacher: Settings) -> bool:
    return Path(student.model).resolve() == Path(teacher.model).resolve()
