"""Runs only phase 3 of `v2_phase_all` (12 quarters): --adapter RUN/adapters/phase2."""

from playtune import load_recipe, main

recipe = load_recipe("v2_phase_all").only("phase3")

if __name__ == "__main__":
    main(recipe)
