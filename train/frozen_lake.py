"""Slippery FrozenLake by playouts, judged on maps that training never met."""

from playtune import Recipe, main

recipe = Recipe(game="frozen_lake")

if __name__ == "__main__":
    main(recipe)
