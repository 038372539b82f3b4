"""The `gold` command."""

import shlex
from pathlib import Path

from playtune import plugins
from playtune.backends import import_stack, load_backend
from playtune.cli.train import named_recipe, order_from, recipe_parser
from playtune.config.teachers import teacher_settings
from playtune.errors import BadInput
from playtune.runs.claims import LOCK, require_empty, writable
from playtune.runs.directory import RunDirectory
from playtune.runs.models import with_original_in_place
from playtune.runs.plan import Plan, make_plan


def write_gold(arguments: list[str]) -> None:
    parser = recipe_parser("gold RECIPE")
    parser.description = (
        "Has the teacher play distill.gold_matches matches, and stores them in --out. "
        "The same command again writes only what is missing."
    )
    recipe, name, options = named_recipe("gold distill_heal --out DIR", arguments, parser)
    order = order_from(recipe, name, options)
    if not order.out or len(order.settings.distillations) != 1:
        raise BadInput("gold needs --out DIR, and a recipe with one distillation stage.")
    plan = make_plan(order.settings)
    with writable():
        order.out.mkdir(parents=True, exist_ok=True)
        if (order.out / "config.json").exists() or not (order.out / LOCK).exists():
            require_empty(order.out)
        directory = RunDirectory(order.out)
    with directory:
        _write(plan, directory)
        setting = shlex.quote(f"distill.gold={order.out}")
        directory.say(f"The store is whole. Train on it with --set {setting}")


def _write(plan: Plan, directory: RunDirectory) -> None:
    import_stack(plan.settings, directory.scratch)
    from playtune.backends.base import load_chat
    from playtune.distilling.gold import write_store
    from playtune.distilling.teachers import Teacher, check_pair

    settings = with_original_in_place(plan, directory)
    [stage] = settings.distillations
    game = next(each.game for each in plan.stages if each.stage.name == stage.name)
    own = teacher_settings(settings, stage).model_copy(update={"full_training": False})
    if not own.adapter and own.sampler != "model" and own.backend == "gpu":
        own = own.model_copy(update={"lora_rank": 8})  # our requests to vLLM carry an adapter
    folder = Path(str(stage.teacher))
    source = {
        "teacher": plugins.weights_fingerprint(folder) if folder.is_dir() else stage.teacher,
        "game": [Path(settings.game_file).stem, settings.game | stage.game],
        "data": sorted(map(plugins.fingerprint, game.files())),
    }
    check_pair(settings, stage)
    teacher, student = Teacher(load_backend(own, directory.scratch)), load_chat(settings.model)[0]
    write_store(
        directory.path, teacher, student, game, stage, source, stage.gold_matches, directory.say
    )
