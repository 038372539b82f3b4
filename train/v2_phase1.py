"""Runs only phase 1 of `v2_phase_all` (4 quarters): --adapter RUN/adapters/sft."""

from playtune import load_recipe, main

recipe = load_recipe("v2_phase_all").only("phase1")

if __name__ == "__main__":
    main(recipe)
