"""The portfolio game with a decision every quarter, among shocks that overlap."""

from playtune import GRPO, SFT, Recipe, load_recipe, main

SMALL_GAME = {
    "game.kinds": load_recipe("v2_phase_all").profiles["cpu"]["game.kinds"],
    "game.quarters": 4,
    "max_answer_tokens": 48,
}

recipe = Recipe(
    game="portfolio",
    stages=[
        SFT(steps=150),
        # A quarter's weights decide its return, and little else. Later returns would be noise.
        GRPO(name="play", rewards=["payoffs"], discount=0, kl_reference="start", kl_weight=0.05),
    ],
    settings={"game.quarterly": True, "game.quarters": 8, "game.teacher_looks_back": True},
    profiles={
        "smoke": SMALL_GAME,
        "cpu": {
            **SMALL_GAME,
            "sft.steps": 100,
            "play.steps": 20,
            "play.warmup_steps": 2,
            "play.groups": 8,
            "validation_games": 32,
            "final_games": 64,
        },
    },
)

if __name__ == "__main__":
    main(recipe)
