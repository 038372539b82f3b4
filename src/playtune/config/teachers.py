"""What a stage's `teacher` names: a model or an adapter."""

from pathlib import Path

from playtune.config.adapters import adapter_settings, is_missing_folder
from playtune.config.settings import Distill, Settings
from playtune.errors import BadInput


def teacher_settings(student: Settings, stage: Distill) -> Settings:
    """The settings that would load the teacher. A rank of 0 is a model without an adapter."""
    assert stage.teacher
    if Path(stage.teacher, "adapter_config.json").is_file():
        if student.full_training and student.backend == "gpu":
            raise BadInput(
                "Unsloth cannot hold an adapter beside a model that trains in full. "
                "Pass the teacher's merged export to --teacher."
            )
        with_adapter = student.model_copy(update={"adapter": stage.teacher, "full_training": False})
        return with_adapter.model_copy(update=adapter_settings(with_adapter, asked=()))
    if adapters := sorted(map(str, Path(stage.teacher).glob("adapters/*"))):
        raise BadInput(f"{stage.teacher} is a run. Pass one of {', '.join(adapters)} to --teacher.")
    if is_missing_folder(stage.teacher):
        raise BadInput(f"There is no teacher at {stage.teacher}. Pass a folder or a model's name.")
    return student.model_copy(update={"model": stage.teacher, "adapter": None, "lora_rank": 0})


def shares_the_model(student: Settings, teacher: Settings) -> bool:
    """Whether the teacher is just other weights in the student's adapter."""
    fits = (teacher.lora_rank, teacher.lora_alpha) == (student.lora_rank, student.lora_alpha)
    return (
        _is_same_model(student, teacher)
        and not student.full_training
        and (fits or not teacher.adapter)
    )


def teachers_shape(student: Settings) -> dict[str, int]:
    """The rank and alpha that spare a second copy of the model, if there are any."""
    for stage in student.distillations:
        own = teacher_settings(student, stage) if stage.teacher else None
        if own and own.adapter and _is_same_model(student, own):
            return {"lora_rank": own.lora_rank, "lora_alpha": own.lora_alpha}
    return {}


def _is_same_model(student: Settings, teacher: Settings) -> bool:
    return Path(student.model).resolve() == Path(teacher.model).resolve()
