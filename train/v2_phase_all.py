"""Runs the portfolio curriculum: an SFT warm start, then three GRPO phases of longer games."""

from functools import partial

from playtune import GRPO, SFT, Recipe, main

# A 135M model can learn this game in minutes. It has eight kinds of shock, from all three tiers.
SMALL_GAME = {
    "game.reasoning": "brief",
    "game.kinds": [
        *("oil_supply_cut", "green_subsidy", "bank_failure"),
        *("pandemic", "rate_cut", "heatwave"),
        *("tech_mania", "stimulus"),
    ],
}

# The action's optional fields gain little reward compared with the choice of asset. Rank-based
# advantages let that small gain count. The KL penalty towards the warm start keeps the model trying
# those fields until they pay off.
Phase = partial(GRPO, advantage_scale="rank", kl_reference="start", kl_weight=0.3)

recipe = Recipe(
    game="portfolio",
    stages=[
        SFT(steps=150),
        # Until carbon is rewarded, offsets are a pure cost, and the model would stop buying them
        # permanently. The first two phases therefore ignore them.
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
            # Late in the run, few groups have unequal rewards. A full learning rate on those few
            # makes the model misread more headlines.
            schedule="linear",
            game={"quarters": 12},
            rewards=["format", "regret", "sharpe", "drawdown", "carbon"],
        ),
    ],
    settings={"lora_rank": 16, "game.quarters": 12, "game.teacher_fields": "several"},
    profiles={
        # The tiny model needs short answers.
        "smoke": {**SMALL_GAME, "game.teacher_fields": "one"},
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
