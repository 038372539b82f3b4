"""The prisoner's dilemma with plain GRPO, from the same start, which learns to defect."""

from dataclasses import replace

from playtune import load_recipe, main

NAIVE = {"play.estimator": "group", "play.opponents": ["self"]}

aligned = load_recipe("ipd_adalign")
profiles = {name: {**own, **NAIVE} for name, own in aligned.profiles.items()}
# Defection is quickly learned, and needs none of the early entropy that alignment does.
profiles["cpu"] |= {"play.steps": 20, "play.entropy_weight": 0.05}
recipe = replace(aligned, profiles=profiles)

if __name__ == "__main__":
    main(recipe)
