"""Trains on word problems with a numeric answer: GSM8K, or your own with --data FILE."""

from playtune import GRPO, SFT, Recipe, main

recipe = Recipe(
    game="questions",
    stages=[
        # An instruct model reasons better than the reference solutions, so SFT is off by default.
        SFT(steps=0),
        GRPO(name="solve", steps=200, rewards=["payoffs", "format"]),
    ],
    settings={"game.data": "openai/gsm8k:main", "final_games": 1319},
    profiles={
        "smoke": {"game.data": "arithmetic", "max_answer_tokens": 8, "solve.group_size": 16},
        "cpu": {
            "sft.steps": 30,
            "solve.steps": 10,
            "solve.groups": 4,
            "max_answer_tokens": 192,
            "validation_games": 32,
            "final_games": 64,
        },
    },
)

if __name__ == "__main__":
    main(recipe)
