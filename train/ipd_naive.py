"""`ipd_adalign` with plain GRPO's estimator and nothing else changed, which learns to defect."""

from dataclasses import replace

from playtune import load_recipe, main

aligned = load_recipe("ipd_adalign")
recipe = replace(aligned, settings={**aligned.settings, "play.estimator": "group"})

if __name__ == "__main__":
    main(recipe)
