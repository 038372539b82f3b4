"""Trains Kuhn poker by self-play. Evaluates against an equilibrium and by exploitability."""

from playtune import Recipe, main

recipe = Recipe(game="openspiel", settings={"game.name": "kuhn_poker"})

if __name__ == "__main__":
    main(recipe)
