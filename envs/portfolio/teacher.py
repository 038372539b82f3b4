"""A deliberately imperfect scripted teacher.

It always recognises the shock, but mostly trades on the first-order effect alone. That gives
the model the format and enough variety to explore, and leaves the real lesson to GRPO.
"""

import json
import random
from typing import Any

import numpy as np

from .accounts import PUT_STRIKE
from .action import ASSETS, LIMITS
from .prompts import Reasoning
from .shocks import Shock

INSIGHT_CHANCE = 0.3
WHIM_CHANCE = 0.05
SECOND_ASSET_CHANCE = 0.2
EXTRA_FIELD_CHANCE = 0.4

_NO_INSIGHT = ["I expect the first move to hold.", "I see nothing further."]


def teacher_answer(shock: Shock, reasoning: Reasoning, dice: random.Random) -> str:
    insight = dice.random() < INSIGHT_CHANCE
    asset = shock.lasting_asset if insight else shock.obvious_asset
    if dice.random() < WHIM_CHANCE:
        asset = dice.choice(ASSETS)
    weights = {asset: 1}
    if dice.random() < SECOND_ASSET_CHANCE:
        weights = {asset: 3, dice.choice([other for other in ASSETS if other != asset]): 1}
    action: dict[str, Any] = {"weights": weights}
    if (extras := _plausible_extras(shock, asset)) and dice.random() < EXTRA_FIELD_CHANCE:
        action.update([dice.choice(extras)])

    if reasoning == "brief":
        # With the shock's name alone, a small model learns one favourite asset for all news.
        driver = shock.drivers[-1 if insight else 0]
        return f"<reasoning>{shock.label}: {driver} lifts {asset}</reasoning>{json.dumps(action)}"
    first, second, third = shock.reasons if insight else [shock.reasons[0], *_NO_INSIGHT]
    return (
        f"<reasoning>\nShock: {shock.label}.\nFirst order: {first}\nSecond order: {second}\n"
        f"Third order: {third}\n</reasoning>\n{json.dumps(action)}"
    )


def _plausible_extras(shock: Shock, asset: str) -> list[tuple[str, float | str]]:
    candidates: list[tuple[bool, str, float | str]] = [
        (asset == "GREEN", "infra_commit", LIMITS["infra_commit"]),
        (asset == "OIL", "carbon_offset_buy", 0.02),
        (bool(np.mean(shock.effects[0]) < PUT_STRIKE), "put_hedge", LIMITS["put_hedge"]),
        (shock.winning_bet != "status_quo", "tech_bet", shock.winning_bet),
    ]
    return [(name, value) for plausible, name, value in candidates if plausible]
