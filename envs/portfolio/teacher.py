"""A deliberately imperfect scripted teacher.

The teacher always recognises the shock, but mostly trades on the first-order effect alone. SFT thus
teaches the format and enough variety to explore, and GRPO has to find the better trade.
"""

import json
import random
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .accounts import PUT_STRIKE
from .action import ASSETS, LIMITS
from .prompts import Reasoning
from .shocks import Shock

Fields = Literal["one", "several"]

INSIGHT_CHANCE = 0.3
WHIM_CHANCE = 0.05
SECOND_ASSET_CHANCE = 0.2
EXTRA_FIELD_CHANCE = 0.4
OFFSETS_CHANCE = 0.7

_OFFSETS = "carbon_offset_buy"
_NO_INSIGHT = ["I expect the first move to hold.", "I see nothing further."]


def teacher_answer(
    shock: Shock, reasoning: Reasoning, rng: random.Random, fields: Fields = "one"
) -> str:
    insight = rng.random() < INSIGHT_CHANCE
    asset = shock.lasting_asset if insight else shock.obvious_asset
    if rng.random() < WHIM_CHANCE:
        asset = rng.choice(ASSETS)
    weights = {asset: 1}
    if rng.random() < SECOND_ASSET_CHANCE:
        weights = {asset: 3, rng.choice([other for other in ASSETS if other != asset]): 1}
    action: dict[str, Any] = {"weights": weights}
    extras = _plausible_extras(shock, asset, waves=3 if insight and fields == "several" else 1)
    if fields == "several":
        # Offsets are rewarded only in the last phase, so they need a head start. They come last in
        # the JSON, where they do not compete with a bet for the same token.
        for name, value in sorted(extras, key=lambda extra: extra[0] == _OFFSETS):
            if rng.random() < (OFFSETS_CHANCE if name == _OFFSETS else EXTRA_FIELD_CHANCE):
                action[name] = value
    elif extras and rng.random() < EXTRA_FIELD_CHANCE:
        action.update([rng.choice(extras)])

    if reasoning == "brief":
        # With the shock's name alone, a small model learns one favourite asset for all news.
        driver = shock.drivers[-1 if insight else 0]
        return f"<reasoning>{shock.label}: {driver} lifts {asset}</reasoning>{json.dumps(action)}"
    first, second, third = shock.reasons if insight else [shock.reasons[0], *_NO_INSIGHT]
    return (
        f"<reasoning>\nShock: {shock.label}.\nFirst order: {first}\nSecond order: {second}\n"
        f"Third order: {third}\n</reasoning>\n{json.dumps(action)}"
    )


def quarterly_answer(shocks: Sequence[Shock], rng: random.Random, looks_back: bool) -> str:
    """Trade on the latest shock or, with `looks_back`, on either of the last two at random.

    The random choice keeps both trades in use, so that GRPO has a choice to learn from.
    """
    latest = shocks[-1]
    if looks_back:
        names, trades = latest.label, [(latest.drivers[0], latest.obvious_asset)]
        for earlier in shocks[-2:-1]:
            names += f" after {earlier.label}"
            trades.append((earlier.drivers[-1], earlier.lasting_asset))
        driver, asset = rng.choice(trades)
        reasoning = f"{names}: {driver} lifts {asset}"
    else:
        asset = rng.choice([latest.obvious_asset] * 3 + [rng.choice(ASSETS)])
        reasoning = latest.label
    return f"<reasoning>{reasoning}</reasoning>{json.dumps({'weights': {asset: 1}})}"


def _plausible_extras(shock: Shock, asset: str, waves: int) -> list[tuple[str, float | str]]:
    sees_a_crash = bool(np.mean(shock.effects[:waves], axis=1).min() < PUT_STRIKE)
    candidates: list[tuple[bool, str, float | str]] = [
        (asset == "GREEN", "infra_commit", LIMITS["infra_commit"]),
        (asset == "OIL", _OFFSETS, 0.02),
        (sees_a_crash, "put_hedge", LIMITS["put_hedge"]),
        (shock.winning_bet != "status_quo", "tech_bet", shock.winning_bet),
    ]
    return [(name, value) for plausible, name, value in candidates if plausible]
