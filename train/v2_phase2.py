"""Runs only phase 2 of `v2_phase_all` (8 quarters): --adapter RUN/adapters/phase1."""

from playtune import load_recipe, main

recipe = load_recipe("v2_phase_all").only("phase2")

if __name__ == "__main__":
    main(recipe)
