"""Runs GRPO on your dataset and rewards: --data FILE_OR_NAME --rewards FILE.py::FUNCTION."""

from playtune import GRPO, SFT, Recipe, main

recipe = Recipe(
    game="dataset",
    stages=[SFT(steps=0), GRPO(name="train", steps=200, rewards=["correct"])],
    profiles={
        # A random model earns few rewards and never ends an answer, so this profile only tests that
        # the pipeline runs.
        "smoke": {"sft.steps": 0, "train.mask_truncated": False, "checks.flat_reward": "warn"},
        "cpu": {"train.steps": 20, "train.groups": 4, "validation_games": 32, "final_games": 128},
    },
)

if __name__ == "__main__":
    main(recipe)
