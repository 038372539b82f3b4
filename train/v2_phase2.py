"""Phase 2 alone (8 quarters), from --adapter RUN/adapters/phase1."""

from playtune import load_recipe, main

recipe = load_recipe("v2_phase_all").only("phase2")

if __name__ == "__main__":
    main(recipe)
