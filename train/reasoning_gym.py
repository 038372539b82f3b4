"""Trains on a reasoning-gym task, whose questions are generated: --set game.task=NAME."""

import sys
from pathlib import Path

from playtune import GRPO, SFT, Recipe, main

recipe = Recipe(
    game="reasoning_gym",
    stages=[SFT(steps=0), GRPO(name="solve", steps=200, rewards=["payoffs"])],
    profiles={
        "smoke": {"max_answer_tokens": 16, "sft.steps": 60, "checks.flat_reward": "warn"},
        "cpu": {
            "max_answer_tokens": 24,
            "sft.steps": 4,
            "solve.steps": 50,
            "validation_games": 32,
            "final_games": 256,
        },
    },
)

if __name__ == "__main__":
    # Remove this folder from the path, or this file would shadow the reasoning_gym package.
    sys.path = [
        entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent
    ]
    main(recipe)
