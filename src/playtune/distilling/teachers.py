"""Teachers: another model, or other weights in the student's own adapter."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from playtune.backends import load_backend
from playtune.backends.base import Backend, Weights, load_chat
from playtune.config.settings import Distill, Settings
from playtune.config.teachers import shares_the_model, teacher_settings
from playtune.distilling.readings import Reading, read
from playtune.errors import BadInput
from playtune.model.rows import Row


@dataclass(frozen=True)
class Teacher:
    backend: Backend
    weights: Weights | None = None

    def read(self, rows: Sequence[Row]) -> Reading:
        return read(self.backend, self.weights, rows)


Teachers = dict[str, Teacher]
"""By the name of the stage."""


def check_vocabulary(settings: Settings, stage: Distill) -> None:
    """Needs no weights."""
    teacher = teacher_settings(settings, stage).model
    ours, theirs = (load_chat(each)[0] for each in (settings.model, teacher))
    if ours.vocabulary != theirs.vocabulary:
        raise BadInput(
            f"The teacher {teacher} has another vocabulary than the student {settings.model} "
            f"({len(theirs.tokenizer):,} and {len(ours.tokenizer):,} tokens), so their odds cannot "
            "be compared. Choose two models of one family."
        )


def load_student_and_teachers(settings: Settings, scratch: Path) -> tuple[Backend, Teachers]:
    wanted = {each.name: teacher_settings(settings, each) for each in settings.distillations}
    others = {
        (own.model, own.adapter): own
        for own in wanted.values()
        if not shares_the_model(settings, own)
    }
    # Before the student, whose vLLM engine takes all the memory that is free.
    loaded = {
        key: load_backend(own.model_copy(update={"sampler": "model"}), scratch)
        for key, own in others.items()
    }
    for each in loaded.values():
        each.model.requires_grad_(False)
    student, teachers = load_backend(settings, scratch), {}
    for name, own in wanted.items():
        if other := loaded.get((own.model, own.adapter)):
            teachers[name] = Teacher(other)
        else:
            weights = student.read_adapter(own.adapter) if own.adapter else student.base_weights
            teachers[name] = Teacher(student, weights)
    return student, teachers
