"""Trains on any two-player OpenSpiel game, with settings that suit it: --set game.name=NAME."""

from playtune import Recipe, main

recipe = Recipe(game="openspiel")

if __name__ == "__main__":
    main(recipe)
