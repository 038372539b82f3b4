"""Trains on a TextArena game, by self-play if it has several seats: --set game.id=ID."""

import sys
from pathlib import Path

from playtune import GRPO, SFT, Recipe, main

recipe = Recipe(
    game="textarena",
    # A large enough instruct model can follow the rules unaided, so SFT is off by default.
    stages=[SFT(steps=0), GRPO(name="play", steps=200, rewards=["payoffs"])],
    settings={"eval_temperature": 1, "context": 4096},
    profiles={
        "smoke": {"max_answer_tokens": 8, "sft.steps": 40, "checks.flat_reward": "warn"},
        "cpu": {
            "max_answer_tokens": 8,
            "sft.steps": 30,
            "play.steps": 16,
            "play.groups": 4,
            "validation_games": 32,
            "final_games": 256,
        },
    },
)

if __name__ == "__main__":
    # Remove this folder from the path, or this file would shadow the textarena package.
    sys.path = [
        entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent
    ]
    main(recipe)
