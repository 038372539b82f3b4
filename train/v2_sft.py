"""Runs only the SFT warm start of `v2_phase_all`."""

from playtune import load_recipe, main

recipe = load_recipe("v2_phase_all").only("sft")

if __name__ == "__main__":
    main(recipe)
