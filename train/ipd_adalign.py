"""Trains on the prisoner's dilemma with Advantage Alignment, which learns to reciprocate."""

from playtune import GRPO, SFT, Recipe, main

# These settings follow Piche et al. (2025): 128 games per step, half against earlier snapshots.
PUBLISHED = {
    "lora_rank": 32,
    "lora_alpha": 64,
    "game.conversation": True,
    "play.opponents": ["self", "pool"],
    "play.steps": 3000,
    "play.learning_rate": 3e-6,
    "play.groups": 4,
    "play.group_size": 32,
    "play.alignment": 0.5,
    "play.entropy_weight": 0.01,
}
# Without a conversation there are only five different prompts, so hundreds of games cost little
# more than a few.
SMALL = {
    "sft.batch_size": 64,
    "play.groups": 2,
    "play.group_size": 64,
    "play.alignment": 4,
    # Alignment penalises whichever move is rare. The entropy bonus keeps both moves in use until
    # the model can tell the states apart.
    "play.entropy_weight": 1.0,
    "play.final_entropy_weight": 0.05,
    "play.eval_every": 10,
    "max_answer_tokens": 3,
    "validation_games": 64,
    "final_games": 256,
}

recipe = Recipe(
    game="ipd",
    stages=[
        # The teacher moves at random, so SFT teaches the format but no strategy.
        SFT(steps=32),
        GRPO(
            name="play",
            rewards=["payoffs:0.2"],
            estimator="aligned",
            discount=0.9,
            # This is the published value. It is safe because the dilemma has no mixed equilibrium
            # to oscillate around.
            momentum=0.9,
            advantage_scale="none",
            invalid_penalty=2,
            mask_truncated=False,
        ),
    ],
    # This recipe shows what each estimator learns, good or bad, so nothing is rolled back.
    settings={
        "eval_temperature": 1,
        "final_games": 512,
        "max_answer_tokens": 8,
        "roll_back": False,
    },
    profiles={
        "smoke": {**SMALL, "sft.steps": 30, "play.steps": 10, "play.group_size": 16},
        "cpu": {**SMALL, "play.steps": 60, "play.learning_rate": 1e-4},
        **dict.fromkeys(("t4", "l40s", "a100"), PUBLISHED),
    },
)

if __name__ == "__main__":
    main(recipe)
