"""Loads teachers. A teacher is another model, or other weights in the student's adapter."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from playtune.config.adapters import shares_the_model, teacher_settings, whole_model
from playtune.config.settings import Distill, Settings
from playtune.distillation.answers import samples_of
from playtune.distillation.tiles import Reading, read
from playtune.games.types import Turn
from playtune.models.backends import load_backend
from playtune.models.backends.base import Backend
from playtune.models.published import load_chat, prompts_alike
from playtune.models.weights import Weights
from playtune.utils.errors import ConfigError

_LOGIT_CHANGES = ("final_logit_softcapping", "logit_scale", "logits_scaling")


@dataclass(frozen=True)
class Teacher:
    backend: Backend
    weights: Weights | None = None
    has_own_template: bool = False

    def read(self, turns: Sequence[Turn]) -> Reading:
        """Run the teacher on the turns' answers, with the prompts in its own chat template."""
        chat = self.backend.chat if self.has_own_template else None
        return read(self.backend, self.weights, samples_of(turns, chat))


Teachers = dict[str, Teacher]
"""The teacher of each distillation stage, by the stage's name."""


def check_pair(settings: Settings, stage: Distill) -> None:
    """Check that the two models' predictions can be compared, without loading any weights."""
    teacher = (of_teacher := teacher_settings(settings, stage)).model
    (ours, our_config), (theirs, their_config) = map(load_chat, (settings, of_teacher))
    for model, config in ((settings.model, our_config), (teacher, their_config)):
        if any(
            getattr(config.get_text_config(), key, 1) not in (None, 1) for key in _LOGIT_CHANGES
        ):
            raise ConfigError(
                f"{model} scales or caps its logits, which distillation does not support."
            )
    if ours.vocabulary != theirs.vocabulary:
        raise ConfigError(
            f"The teacher {teacher} has another vocabulary than the student {settings.model} "
            f"({len(theirs.tokenizer):,} and {len(ours.tokenizer):,} tokens), so their "
            "predictions cannot be compared. Choose two models of one family."
        )


def load_student_and_teachers(settings: Settings, scratch: Path) -> tuple[Backend, Teachers]:
    wanted = {stage.name: teacher_settings(settings, stage) for stage in settings.distillations}
    others = {
        (spec.model, spec.adapter): spec
        for spec in wanted.values()
        if not (shares_the_model(settings, spec) and prompts_alike(settings, spec))
    }
    # Load the teachers first, because the student's vLLM engine takes all free memory.
    loaded = {
        key: load_backend(spec.model_copy(update={"sampler": "model"}), scratch)
        for key, spec in others.items()
    }
    for backend in loaded.values():
        backend.model.requires_grad_(False)
    student, teachers = load_backend(settings, scratch), {}
    for name, spec in wanted.items():
        if other := loaded.get((spec.model, spec.adapter)):
            teachers[name] = Teacher(
                other, None, other.chat.sample_prompt != student.chat.sample_prompt
            )
        else:
            weights = student.read_adapter(spec.adapter) if spec.adapter else student.base_weights
            teachers[name] = Teacher(student, weights)
    return student, teachers


def load_starting_model(settings: Settings, start: str | None, scratch: Path) -> Backend | None:
    """Load `start` if it is a whole model. Return None if it is an adapter or is not given.

    Full training overwrites the weights, so the trained model cannot restore its starting point.
    """
    if not start or Path(start, "adapter_config.json").is_file():
        return None
    plain = whole_model(settings, start).model_copy(update={"sampler": "model"})
    return load_backend(plain, scratch)
