"""Lets a teacher play, and stores its matches for later distillation runs."""

from playtune.config.adapters import teacher_settings
from playtune.models.backends import import_stack, load_backend
from playtune.pipeline.models import with_original_in_place
from playtune.plan import Plan
from playtune.storage.directory import RunDirectory


def write_gold_store(plan: Plan, directory: RunDirectory) -> None:
    import_stack(plan.settings, directory.scratch)
    from playtune.distillation.gold import source_of, write_store
    from playtune.distillation.teachers import Teacher, check_pair
    from playtune.models.published import load_chat

    settings = with_original_in_place(plan, directory)
    [stage] = settings.distillations
    game = next(planned.game for planned in plan.stages if planned.stage.name == stage.name)
    for_teacher = teacher_settings(settings, stage).model_copy(update={"full_training": False})
    if not for_teacher.adapter and for_teacher.sampler != "model" and for_teacher.backend == "gpu":
        # playtune's requests to vLLM carry an adapter, so the teacher needs a rank above 0.
        for_teacher = for_teacher.model_copy(update={"lora_rank": 8})
    source = source_of(settings, stage, game)
    check_pair(settings, stage)
    teacher = Teacher(load_backend(for_teacher, directory.scratch))
    student, _ = load_chat(settings)
    write_store(
        directory.path, teacher, student, game, stage, source, stage.gold_matches, directory.say
    )
