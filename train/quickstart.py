"""GRPO from scratch in under a minute: a tiny random model learns to write what is asked for."""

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
    # An answer never ends by itself here, so one that is cut off must count. The KL keeps
    # both kinds of character in play until the model reads which is asked for.
    stages=[GRPO(name="learn", rewards=["payoffs"], kl_weight=0.08, mask_truncated=False)],
    settings=SETTINGS,
    profiles={"smoke": SETTINGS},
)

if __name__ == "__main__":
    main(recipe)
