"""Prunes a model and heals it from the original. Or: --model PRUNED --teacher ORIGINAL."""

from playtune import Distill, Recipe, main

recipe = Recipe(
    game="questions",
    stages=[Distill(name="heal", steps=120, groups=64, group_size=4, batch_size=64)],
    settings={"prune_channels": 0.25, "game.data": "openai/gsm8k:main", "final_games": 512},
    profiles={
        "smoke": {
            "game.data": "arithmetic",
            "max_answer_tokens": 8,
            "prune_channels": 0.75,
            "heal.group_size": 1,
        },
        "cpu": {
            "game.data": "arithmetic",
            "max_answer_tokens": 48,
            "validation_games": 32,
            "final_games": 96,
            "heal.steps": 24,
            "heal.eval_every": 12,
            "heal.learning_rate": 2e-3,
            "heal.warmup_steps": 2,
            "heal.groups": 8,
            "heal.group_size": 1,
            "heal.batch_size": 8,
        },
        "t4": {"model": "unsloth/Qwen3-1.7B", "heal.groups": 16, "heal.batch_size": 16},
    },
)

if __name__ == "__main__":
    main(recipe)
