"""Trains on a running OpenEnv server: --set game.url=URL."""

from playtune import Recipe, main

recipe = Recipe(
    game="openenv",
    # A random model never ends an answer, so without listed moves this only tests the pipeline.
    profiles={"smoke": {"play.mask_truncated": False, "checks.flat_reward": "warn"}},
)

if __name__ == "__main__":
    main(recipe)
