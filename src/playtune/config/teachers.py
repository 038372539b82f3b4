"""What a stage's `teacher` names: a model, an adapter or a run."""

from pathlib import Path

from playtune.config.adapters import adapter_settings
from playtune.config.settings import Distill, Settings
from playtune.errors import BadInput


def teacher_settings(student: Settings, stage: Distill) -> Settings:
    """The settings that would load the teacher. A rank of 0 is a model without an adapter."""
    assert stage.teacher
    if Path(stage.teacher, "adapter_config.json").is_file():
        with_adapter = student.model_copy(update={"adapter": stage.teacher, "full_training": False})
        return with_adapter.model_copy(update=adapter_settings(with_adapter, asked=()))
    if stage.teacher.startswith((".", "/")) and not Path(stage.teacher).is_dir():
        raise BadInput(f"There is no teacher at {stage.teacher}. Pass a folder or a model's name.")
    return student.model_copy(update={"model": stage.teacher, "adapter": None, "lora_rank": 0})


def shares_the_model(student: Settings, teacher: Settings) -> bool:
    """Whether the teacher is just other weights in the student's adapter."""
    is_same = Path(student.model).resolve() == Path(teacher.model).resolve()
    fits = (teacher.lora_rank, teacher.lora_alpha) == (student.lora_rank, student.lora_alpha)
    return is_same and not student.full_training and (fits or not teacher.adapter)
