"""The player's prompts. The rules come first and never vary, so that matches share a prefix."""

from typing import Literal

from playtune import Messages

from . import accounts
from .action import ASSETS, BETS, LIMITS

Reasoning = Literal["brief", "full"]

_BRIEF = (
    f"You run a fund of {', '.join(ASSETS)}. Name the shock in <reasoning> tags, then give JSON: "
    "weights, and if useful infra_commit, carbon_offset_buy, put_hedge, tech_bet."
)

_FULL = f"""\
You run a fund. You read one headline and choose one action, which is held for the whole game. \
Your score is the fund's return after inflation, above that of equal weights, less a carbon charge.

News acts in three waves: the first-order effect in quarter 1, the second-order effect in quarter \
2, and the third-order effect in quarters 3 and 4. Later waves can reverse the first. News can \
also bring stagflation or deflation.

The action is a JSON object. Only weights is required.
- weights: by asset name, largest first, from {", ".join(ASSETS)}. They are scaled to sum to 1. \
Trading costs {accounts.TRADING_COST:.1%}.
- infra_commit (0 to {LIMITS["infra_commit"]}): share locked in clean infrastructure for a year. \
It pays well when the energy transition speeds up, and loses in natural disasters.
- carbon_offset_buy (0 to {LIMITS["carbon_offset_buy"]}): share spent on offsets each year. OIL \
emits {accounts.KG_PER_QUARTER[1]:g} kg a quarter per unit held, other assets almost nothing. Each \
kg over a cap of {12 * accounts.CAP_KG_PER_QUARTER:g} kg per 12 quarters \
costs {accounts.CHARGE_PER_KG}. Spending 0.01 removes \
{accounts.KG_PER_OFFSET / 100:g} kg.
- put_hedge (0 to {LIMITS["put_hedge"]}): share spent on puts each year. The full amount repays \
whatever the equal-weight index loses beyond {-accounts.PUT_STRIKE:.0%} in a quarter.
- tech_bet: one of {", ".join(BETS)}. Any but status_quo gains {accounts.BET_WIN:.0%} if it names \
where the world goes, and otherwise loses {-accounts.BET_LOSS:.0%}.

Answer in under 200 words, in this form:
<reasoning>
Shock: ...
First order: ...
Second order: ...
Third order: ...
</reasoning>
{{"weights": {{"ASSET": 3, "OTHER_ASSET": 1}}, "put_hedge": 0}}"""


def prompt(headline: str, quarters: int, reasoning: Reasoning) -> Messages:
    return [
        {"role": "system", "content": _BRIEF if reasoning == "brief" else _FULL},
        {"role": "user", "content": f"Hold for {quarters} quarters. News: {headline}"},
    ]
