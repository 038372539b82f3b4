"""Tic-tac-toe by self-play, with a baseline for each seat, judged against a random player."""

from playtune import GRPO, SFT, Recipe, main

recipe = Recipe(
    game="openspiel",
    stages=[
        # A teacher who moves at random: legal moves, and no strategy.
        SFT(steps=60, batch_size=32),
        GRPO(name="play", steps=400, rewards=["payoffs"], estimator="seat", mask_truncated=False),
    ],
    settings={
        "game.name": "tic_tac_toe",
        "eval_temperature": 1,
        "max_answer_tokens": 4,
        "final_games": 512,
    },
    profiles={
        "cpu": {
            "sft.steps": 40,
            "play.steps": 16,
            "play.groups": 4,
            "play.group_size": 8,
            "validation_games": 64,
            "final_games": 384,
        },
    },
)

if __name__ == "__main__":
    main(recipe)
