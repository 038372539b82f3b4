"""The portfolio curriculum: an SFT warm start, then three GRPO phases of growing length."""

from playtune import GRPO, SFT, Recipe, main

# What a 135M model can learn in minutes: eight kinds of shock, from all three tiers.
SMALL_GAME = {
    "game.reasoning": "brief",
    "game.kinds": [
        *("oil_supply_cut", "green_subsidy", "bank_failure"),
        *("pandemic", "rate_cut", "heatwave"),
        *("tech_mania", "stimulus"),
    ],
}

recipe = Recipe(
    game="portfolio",
    stages=[
        SFT(steps=150),
        GRPO(name="phase1", steps=50, game={"quarters": 4}, rewards=["format", "regret"]),
        GRPO(
            name="phase2",
            steps=100,
            game={"quarters": 8},
            rewards=["format", "regret", "sharpe", "drawdown"],
        ),
        GRPO(
            name="phase3",
            steps=80,
            game={"quarters": 12},
            rewards=["format", "regret", "sharpe", "drawdown", "carbon"],
        ),
    ],
    settings={"lora_rank": 16, "game.quarters": 12},
    profiles={
        "smoke": SMALL_GAME,
        "cpu": {
            **SMALL_GAME,
            "sft.steps": 70,
            "phase1.steps": 15,
            "phase2.steps": 12,
            "phase3.steps": 15,
        },
    },
)

if __name__ == "__main__":
    main(recipe)
