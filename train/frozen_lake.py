"""Trains on slippery FrozenLake with playouts, and evaluates on held-out maps."""

from playtune import Recipe, main

recipe = Recipe(game="frozen_lake")

if __name__ == "__main__":
    main(recipe)
