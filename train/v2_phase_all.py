"""The portfolio curriculum: an SFT warm start, then three GRPO phases of growing length."""

from functools import partial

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

# The optional fields gain little beside the choice of asset. Ranks let that little count, and the
# pull towards the warm start keeps them being tried until it does.
Phase = partial(GRPO, advantage_scale="rank", kl_reference="start", kl_weight=0.3)

recipe = Recipe(
    game="portfolio",
    stages=[
        SFT(steps=150),
        # Until carbon is rewarded, offsets would be a pure cost, and unlearned for good.
        Phase(
            name="phase1",
            steps=50,
            game={"quarters": 4, "ignore_offsets": True},
            rewards=["format", "regret"],
        ),
        Phase(
            name="phase2",
            steps=100,
            game={"quarters": 8, "ignore_offsets": True},
            rewards=["format", "regret", "sharpe", "drawdown"],
        ),
        Phase(
            name="phase3",
            steps=80,
            kl_weight=0.1,
            schedule="linear",  # full steps on the few groups that still differ blur the reading
            game={"quarters": 12},
            rewards=["format", "regret", "sharpe", "drawdown", "carbon"],
        ),
    ],
    settings={"lora_rank": 16, "game.quarters": 12, "game.teacher_fields": "several"},
    profiles={
        "smoke": {**SMALL_GAME, "game.teacher_fields": "one"},  # short answers, for the tiny model
        "cpu": {
            **SMALL_GAME,
            "max_answer_tokens": 80,
            "sft.steps": 70,
            "grpo.warmup_steps": 2,
            "phase1.steps": 10,
            "phase2.steps": 8,
            "phase3.steps": 18,
        },
    },
)

if __name__ == "__main__":
    main(recipe)
