"""Trains on Trust-and-Split, a game of talk and private values, with Advantage Alignment."""

from playtune import GRPO, SFT, Recipe, main

# These settings follow Piche et al. (2025): 64 games per step, half against earlier snapshots.
PUBLISHED = {"lora_rank": 32, "lora_alpha": 64, "context": 6144, "max_answer_tokens": 128}
SMALL = {
    "game.rounds": 3,
    "game.conversation": False,
    # A model cannot learn to listen while the messages carry no information.
    "game.teacher": "truthful",
    "max_answer_tokens": 12,
    "play.steps": 6,
    "play.groups": 4,
    "play.group_size": 4,
    "validation_games": 16,
    "final_games": 32,
}

recipe = Recipe(
    game="trust_and_split",
    stages=[
        SFT(steps=30),
        GRPO(
            name="play",
            rewards=["payoffs:0.01"],
            opponents=["self", "pool"],
            estimator="aligned",
            alignment=2,
            discount=0.96,
            momentum=0.9,  # This is the published value.
            advantage_scale="none",
            invalid_penalty=0.5,
            # With masking, a turn that rambles until it is truncated would escape the penalty.
            mask_truncated=False,
            kl_weight=0.001,
            kl_reference="base",
        ),
    ],
    settings={"eval_temperature": 1},
    profiles={
        "smoke": SMALL,
        "cpu": {
            **SMALL,
            "game.rounds": 6,
            "sft.steps": 50,
            "sft.batch_size": 24,
            "play.steps": 20,
            "play.opponents": ["self"],
            "play.groups": 8,
            "play.group_size": 16,
            # The KL penalty keeps both claims in use until the model can tell a generous partner
            # from a greedy one.
            "play.kl_reference": "start",
            "play.kl_weight": 0.08,
            "validation_games": 64,
            "final_games": 128,
        },
        **{
            name: {
                **PUBLISHED,
                "sft.steps": 0,  # A large model needs no warm start.
                "play.steps": 3000,
                "play.learning_rate": 3e-6,
                "play.groups": 8,
                "play.group_size": 8,
            }
            for name in ("t4", "l40s", "a100")
        },
    },
)

if __name__ == "__main__":
    main(recipe)
