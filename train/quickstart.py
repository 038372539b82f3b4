"""Teaches a tiny random model to write the requested characters, by GRPO in under a minute."""

from playtune import GRPO, Recipe, main

SETTINGS = {
    "backend": "cpu",
    "model": "tiny-qwen3",
    "max_answer_tokens": 8,
    "token_budget": 1024,
    "validation_games": 32,
    "final_games": 128,
    "learn.steps": 150,
    "learn.groups": 4,
    "learn.group_size": 8,
    "learn.learning_rate": 1e-3,
}

recipe = Recipe(
    game="symbols",
    # This model never ends an answer by itself, so truncated answers must count. The KL penalty
    # keeps both kinds of character in use until the model learns to read which kind is requested.
    stages=[GRPO(name="learn", rewards=["payoffs"], kl_weight=0.08, mask_truncated=False)],
    settings=SETTINGS,
    profiles={"smoke": SETTINGS},
)

if __name__ == "__main__":
    main(recipe)
