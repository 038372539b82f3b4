"""Trains Qwen2.5-0.5B-Instruct on GSM8K with a GPU, to beat verl's 54.3%. Not yet run."""

from playtune import GRPO, Recipe, main

recipe = Recipe(
    game="questions",
    stages=[GRPO(name="solve", steps=300, rewards=["payoffs"])],
    settings={
        "model": "Qwen/Qwen2.5-0.5B-Instruct",
        "game.data": "openai/gsm8k:main",
        "lora_rank": 32,
        "max_answer_tokens": 512,
        "validation_games": 256,
        "final_games": 1319,
        "solve.groups": 32,
        "solve.group_size": 8,
    },
    profiles={
        "smoke": {
            "game.data": "arithmetic",
            "solve.mask_truncated": False,
            "checks.flat_reward": "warn",
        }
    },
)

if __name__ == "__main__":
    main(recipe)
