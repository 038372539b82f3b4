"""Trains on the portfolio game with overlapping shocks and one asset to pick each quarter."""

from playtune import Recipe, load_recipe, main

SMALL_GAME = {
    "game.kinds": load_recipe("v2_phase_all").profiles["cpu"]["game.kinds"],
    "game.quarters": 4,
}

recipe = Recipe(
    game="portfolio",
    settings={"game.quarterly": True, "game.all_in": True, "game.quarters": 8},
    profiles={"smoke": SMALL_GAME, "cpu": SMALL_GAME},
)

if __name__ == "__main__":
    main(recipe)
