"""A task of reasoning-gym, which generates its questions: --set game.task=NAME."""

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
    # This file would be taken for the package of its name.
    sys.path = [
        each for each in sys.path if Path(each).resolve() != Path(__file__).resolve().parent
    ]
    main(recipe)
