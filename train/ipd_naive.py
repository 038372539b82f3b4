"""Runs `ipd_adalign` with only the estimator changed to plain GRPO, which learns to defect."""

from dataclasses import replace

from playtune import load_recipe, main

aligned = load_recipe("ipd_adalign")
recipe = replace(aligned, settings={**aligned.settings, "play.estimator": "group"})

if __name__ == "__main__":
    main(recipe)
