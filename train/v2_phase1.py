"""Phase 1 alone (4 quarters), from --adapter RUN/adapters/sft."""

from playtune import load_recipe, main

recipe = load_recipe("v2_phase_all").only("phase1")

if __name__ == "__main__":
    main(recipe)
