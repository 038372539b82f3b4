"""Trains tic-tac-toe by self-play with playouts, and evaluates against a random player."""

from playtune import Recipe, main

recipe = Recipe(game="openspiel", settings={"game.name": "tic_tac_toe"})

if __name__ == "__main__":
    main(recipe)
