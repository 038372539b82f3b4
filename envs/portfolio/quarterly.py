"""The portfolio game with news and a decision in every quarter. Only the weights count.

An invalid answer keeps the previous weights, and its quarter pays -1.
"""

import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from playtune import Dialogue, Match, Messages, Outcome, Step

from .accounts import KG_PER_QUARTER, TRADING_COST, Accounts
from .action import ASSETS, Action, InvalidAction, has_reasoning, parse_action
from .market import INFLATION, LOWEST_GROWTH, SEVERITY_RANGE, Array, Economy
from .shocks import SHOCKS, Shock
from .teacher import quarterly_answer

INVALID_PAYOFF = -1.0
_WAVES = 4
_RULES = (
    f"You run a fund of {', '.join(ASSETS)}. Each quarter brings news, which moves prices for "
    f"{_WAVES} quarters; its later effects can reverse the first. Trading costs "
    f"{TRADING_COST:.1%}, and much OIL costs a carbon charge. Name the latest shock in <reasoning> "
    'tags, then give this quarter\'s weights as JSON: {"weights": {"ASSET": 1}}.'
)
_ALL_IN_RULES = (
    f"Each line is a quarter's news, and the last is the present one's. News moves prices for "
    f"{_WAVES} quarters. Name the one asset to hold now: {', '.join(ASSETS)}."
)


class QuarterlyMatch(Match):
    def __init__(
        self,
        shocks: list[Shock],
        headlines: list[str],
        rng: np.random.Generator,
        growing: bool,
        economy: Economy,
        all_in: bool = False,
    ) -> None:
        self.shocks, self.headlines = shocks, headlines
        self._choices = {0: ASSETS} if all_in else {}
        effects = np.zeros((len(shocks) + _WAVES, len(ASSETS)))
        for quarter, shock in enumerate(shocks):
            first, second, third = rng.uniform(*SEVERITY_RANGE) * np.array(shock.effects)
            effects[quarter : quarter + _WAVES] += first, second, third / 2, third / 2
        self.expected = np.maximum(1 + economy.means + effects[: len(shocks)], LOWEST_GROWTH)
        self.growth = self.expected * economy.luck(len(shocks), rng)
        self._dialogue = Dialogue(_ALL_IN_RULES if all_in else _RULES, growing)
        self._held: list[Action] = []
        self._payoffs: list[float] = []
        self._faults: list[str] = []
        self._has_reasoned = True

    def begin(self) -> Step:
        return Step({0: self._ask()}, choices=self._choices)

    def step(self, moves: Mapping[int, str]) -> Step:
        self._dialogue.answered(moves[0])
        self._has_reasoned &= has_reasoning(moves[0])
        faults = len(self._faults)
        try:
            self._held.append(read_weights(moves[0], bool(self._choices)))
        except InvalidAction as reason:
            self._held.append(self._held[-1] if self._held else Action())
            self._faults.append(f"invalid in quarter {len(self._held)}: {reason}")
        lead = self._real_growth(self._held) - self._real_growth([Action()] * len(self._held))
        payoff = INVALID_PAYOFF if self._faults[faults:] else float(lead[:, -1].mean())
        if len(self._held) < len(self.shocks):
            self._payoffs.append(payoff)
            return Step({0: self._ask()}, payoffs={0: payoff}, choices=self._choices)
        facts = self._facts()
        self._payoffs.append(payoff - facts["carbon_charge"])
        picks = ", ".join(ASSETS[np.argmax(held.weights)] for held in self._held)
        action = self._faults[0] if self._faults else f"mostly {picks}"
        outcome = Outcome(
            score=sum(self._payoffs), valid=not self._faults, facts=facts, action=action
        )
        return Step(outcomes={0: outcome}, payoffs={0: self._payoffs[-1]})

    def abandon(self, seat: int) -> Step:
        lost = INVALID_PAYOFF * (len(self.shocks) - len(self._payoffs))
        score, why = sum(self._payoffs) + lost, "the match outgrew the context"
        return Step(outcomes={0: Outcome(score=score, valid=False, action=why)}, payoffs={0: lost})

    def demonstration(self, rng: random.Random, looks_back: bool) -> Messages:
        """Return the teacher's example for a randomly chosen quarter."""
        step = self.begin()
        for quarter in range(rng.randint(1, len(self.shocks))):
            answer = quarterly_answer(self.shocks[: quarter + 1], rng, looks_back)
            example = [*step.observations[0], {"role": "assistant", "content": answer}]
            step = self.step({0: answer})
        return example

    def _ask(self) -> Messages:
        now = len(self._held)
        # Without a conversation, the prompt repeats the news that still affects prices.
        first = now if self._dialogue.growing else max(now + 1 - _WAVES, 0)
        # A small model learns to find the latest headline much faster if no text follows it.
        if self._choices:
            return self._dialogue.ask("\n".join(self.headlines[first : now + 1]))
        news = [
            f"Quarter {quarter + 1} news: {self.headlines[quarter]}"
            for quarter in range(first, now + 1)
        ]
        return self._dialogue.ask(
            "\n".join([*news, f"Decide quarter {now + 1} of {len(self.shocks)}."])
        )

    def _real_growth(self, actions: Sequence[Action]) -> Array:
        """Return the real growth so far, of shape (paths, quarters).

        Each quarter starts by rebalancing from the weights that the previous quarter ended with.
        """
        weights = np.array([action.weights for action in actions])
        grown = self.growth[:, : len(actions)] * weights
        growth = grown.sum(axis=2)
        drifted = np.insert(grown[:, :-1] / growth[:, :-1, None], 0, Action().weights, axis=1)
        turnover = np.abs(weights - drifted).sum(axis=2)
        return np.asarray(growth * (1 - TRADING_COST * turnover) / (1 + INFLATION["normal"]))

    def _accounts(self, actions: Sequence[Action]) -> Accounts:
        """Return the accounts of these actions.

        Emissions are counted per unit of the fund, so that growth does not increase the charge.
        """
        value = np.insert(np.cumprod(self._real_growth(actions), axis=1), 0, 1.0, axis=1)
        kg = sum(float(KG_PER_QUARTER @ action.weights) for action in actions)
        return Accounts(value, np.full(len(value), kg))

    def _facts(self) -> dict[str, Any]:
        ours, equal = self._accounts(self._held), self._accounts([Action()] * len(self._held))
        return {
            "kinds": [shock.kind for shock in self.shocks],
            "has_reasoning": self._has_reasoned,
            "actions": [action.as_dict()["weights"] for action in self._held],
            "real_return": ours.real_return,
            "regret": ours.real_return - equal.real_return,
            "sharpe": ours.sharpe,
            "drawdown": ours.drawdown,
            "carbon_kg": float(ours.carbon_kg.mean()),
            "carbon_excess_kg": ours.excess_kg,
            "carbon_charge": ours.carbon_charge,
        }


def read_weights(answer: str, all_in: bool) -> Action:
    if all_in and answer.strip() in ASSETS:
        return Action(tuple(float(asset == answer.strip()) for asset in ASSETS))
    return Action(parse_action(answer).weights)


def best_constant(shocks: Sequence[Shock], economy: Economy) -> Action:
    """Put the whole fund into the asset that does best after the average shock."""
    means = economy.means + np.mean([np.sum(shock.effects, axis=0) for shock in shocks], axis=0)
    return Action(tuple(np.eye(len(ASSETS))[np.argmax(means)].tolist()))


def on_the_latest_headline(messages: Messages) -> str:
    """Put the whole fund into the asset that the latest shock lifts first.

    This control shows what a player can do without remembering earlier news.
    """
    lines = [line for line in messages[-1]["content"].splitlines() if not line.startswith("Decide")]
    headline = lines[-1].rpartition(" news: ")[2]
    [shock] = [
        s for s in SHOCKS.values() if any(headline in texts for texts in s.headlines.values())
    ]
    return json.dumps({"weights": {shock.obvious_asset: 1}})
