"""Distils a trained portfolio policy into another model: --teacher RUN/adapters/phase3."""

from playtune import Distill, Recipe, load_recipe, main

trained = load_recipe("v2_phase_all")
SMALL_GAME = trained.profiles["smoke"]

recipe = Recipe(
    game=trained.game,
    # An untrained student's answers are mostly invalid, so training starts on the teacher's answers
    # and shifts gradually to the student's.
    stages=[Distill(name="copy", steps=150, gold_weight=1, gold_decay=1.5, anchor_weight=0)],
    settings=trained.settings,
    profiles={
        "smoke": {**SMALL_GAME, "copy.steps": 120, "copy.learning_rate": 5e-3},
        "cpu": {**SMALL_GAME, "copy.steps": 50, "copy.groups": 8, "copy.batch_size": 8},
        **{gpu: {"model": "unsloth/Qwen3-0.6B"} for gpu in ("t4", "l40s", "a100")},
    },
)

if __name__ == "__main__":
    main(recipe)
