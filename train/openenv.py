"""Trains on a running OpenEnv server: --set game.url=URL."""

from playtune import Recipe, main

recipe = Recipe(
    game="openenv",
    # Playouts would send the server thousands of requests in each step.
    settings={"grpo.playouts": 0, "grpo.groups": 4, "grpo.group_size": 8},
    profiles={
        # A random model never ends an answer, so this profile only tests that the pipeline runs.
        "smoke": {"play.mask_truncated": False, "checks.flat_reward": "warn"},
        "cpu": {"play.steps": 40, "final_games": 256},
    },
)

if __name__ == "__main__":
    main(recipe)
