"""The portfolio game: one seat, one turn, and a score averaged over many market paths."""

import json
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from playtune import Control, Episode, Game, Match, Messages, Outcome, Picture, Split, Step

from .accounts import LOCKED_QUARTERS, settle
from .action import ASSETS, Action, InvalidAction, has_reasoning, parse_action
from .fitting import best_action
from .history import load_history
from .market import BUILT_IN, LONGEST_GAME, Economy, Market, draw_market
from .prompts import Reasoning, prompt
from .quarterly import QuarterlyMatch, best_constant, on_the_latest_headline, read_weights
from .shocks import SHOCKS, Shock
from .teacher import Fields, teacher_answer

INVALID_SCORE = -1.0
LOWEST_VALID_SCORE = -0.99
FITTING_GAMES_PER_KIND = 4

_SPLITS: tuple[Split, ...] = ("train", "validation", "final")
_REPORTED_FACTS = ("regret", "sharpe", "drawdown", "carbon_kg")


@dataclass(frozen=True)
class PortfolioMatch(Match):
    shock: Shock
    headline: str
    messages: Messages
    market: Market
    ignore_offsets: bool = False

    def begin(self) -> Step:
        return Step(observations={0: self.messages})

    def step(self, moves: Mapping[int, str]) -> Step:
        facts: dict[str, Any] = {
            "kind": self.shock.kind,
            "tier": self.shock.tier,
            "has_reasoning": has_reasoning(moves[0]),
        }
        try:
            action = parse_action(moves[0])
        except InvalidAction as reason:
            score, valid, understood = INVALID_SCORE, False, f"invalid: {reason}"
        else:
            if self.ignore_offsets:
                action = replace(action, carbon_offset_buy=0.0)
            facts |= self.results(action)
            score, valid, understood = _score(facts), True, str(action)
        outcome = Outcome(
            score=score, valid=valid, facts=facts, action=understood, unit=self.headline
        )
        return Step(outcomes={0: outcome})

    def results(self, action: Action) -> dict[str, Any]:
        accounts = settle(action, self.market)
        return {
            "action": action.as_dict(),
            "real_return": accounts.real_return,
            "regret": accounts.real_return - settle(Action(), self.market).real_return,
            "sharpe": accounts.sharpe,
            "drawdown": accounts.drawdown,
            "carbon_kg": float(accounts.carbon_kg.mean()),
            "carbon_excess_kg": accounts.excess_kg,
            "carbon_charge": accounts.carbon_charge,
        }

    def score(self, action: Action) -> float:
        return _score(self.results(action))


def _score(results: Mapping[str, float]) -> float:
    return max(results["regret"] - results["carbon_charge"], LOWEST_VALID_SCORE)


class Portfolio(Game):
    quarters: int = Field(LONGEST_GAME, ge=LOCKED_QUARTERS, le=LONGEST_GAME)
    kinds: tuple[str, ...] = tuple(SHOCKS)
    reasoning: Reasoning = "full"
    teacher_fields: Fields = "one"
    teacher_looks_back: bool = False
    ignore_offsets: bool = False
    shuffled_news: bool = False
    quarterly: bool = False
    conversation: bool = False
    all_in: bool = False
    data: str | None = Field(None, min_length=1)
    means: Literal["data", "built_in"] = "data"
    resample: bool = False

    def model_post_init(self, _: Any) -> None:
        if self.resample and not self.data:
            raise ValueError("game.resample needs market files. Pass --data")
        if self.all_in and not self.quarterly:
            raise ValueError("game.all_in needs game.quarterly=true")
        if self.data:
            _history.cache_clear()  # A file may have been edited since it was cached.
            _economy.cache_clear()
            _history(self.data)

    @property
    def economy(self) -> Economy:
        return _economy(self.data, self.means == "data", self.resample) if self.data else BUILT_IN

    def files(self) -> list[Path]:
        return _history(self.data).files if self.data else []

    def remarks(self) -> list[str]:
        return _history(self.data).remarks if self.data else []

    @field_validator("kinds")
    @classmethod
    def _known_kinds(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        if len(kinds) < 2 or len(set(kinds) & SHOCKS.keys()) < len(kinds):
            raise ValueError(f"name two or more different kinds from {', '.join(SHOCKS)}")
        return kinds

    def match(self, split: Split, seed: int) -> PortfolioMatch | QuarterlyMatch:
        return self._quarterly_match(split, seed) if self.quarterly else self._held(split, seed)

    def _quarterly_match(self, split: Split, seed: int) -> QuarterlyMatch:
        rng = np.random.default_rng([_SPLITS.index(split), seed])
        true, other = (
            [
                self._news(split, int(news_seed))
                for news_seed in rng.integers(2**31, size=self.quarters)
            ]
            for _ in range(2)
        )
        headlines = [headline for _, headline in (other if self.shuffled_news else true)]
        shocks = [shock for shock, _ in true]
        return QuarterlyMatch(shocks, headlines, rng, self.conversation, self.economy, self.all_in)

    def _held(self, split: Split, seed: int) -> PortfolioMatch:
        shock, headline = self._news(split, seed)
        rng = np.random.default_rng([_SPLITS.index(split), seed])
        market = draw_market(shock, self.quarters, rng, self.economy)
        shown = headline
        # Show any other headline, even one of the same kind. Always showing a wrong kind would be
        # worse than showing no news, so the control would be too easy to beat.
        while self.shuffled_news and shown == headline:
            _, shown = self._news(split, int(rng.integers(2**31)))
        messages = prompt(shown, self.quarters, self.reasoning)
        return PortfolioMatch(shock, headline, messages, market, self.ignore_offsets)

    def _news(self, split: Split, seed: int) -> tuple[Shock, str]:
        """Return the shock and the headline of a seed.

        Consecutive seeds cycle through the kinds, and then the wordings, so that a batch is
        balanced.
        """
        cycle, kind = divmod(seed, len(self.kinds))
        shock = SHOCKS[self.kinds[kind]]
        return shock, shock.headlines[split][cycle % len(shock.headlines[split])]

    def demonstration(self, seed: int) -> Messages | None:
        if self.all_in:
            return None
        if self.quarterly:
            match = self._quarterly_match("train", seed)
            return match.demonstration(random.Random(seed), self.teacher_looks_back)
        shock, headline = self._news("train", seed)
        answer = teacher_answer(shock, self.reasoning, random.Random(seed), self.teacher_fields)
        messages = prompt(headline, self.quarters, self.reasoning)
        return [*messages, {"role": "assistant", "content": answer}]

    def controls(self) -> list[Control]:
        def always(name: str, action: Action) -> Control:
            return Control(name, lambda _: json.dumps(action.as_dict()))

        shuffled = self.model_copy(update={"shuffled_news": True})
        if self.quarterly:
            constant = best_constant([SHOCKS[kind] for kind in self.kinds], self.economy)
        else:
            constant = self._fitted(self.kinds)
        return [
            always("equal_weight", Action()),
            always("best_constant", constant),
            Control("shuffled_news", game=shuffled),
            *([Control("latest_headline", on_the_latest_headline)] if self.quarterly else []),
        ]

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        valid = [episode.facts for episode in episodes if episode.valid]
        means = {name: fmean(facts[name] for facts in valid) for name in _REPORTED_FACTS if valid}
        return means if self.quarterly else self._headroom(episodes) | means

    def pictures(self, episodes: Sequence[Episode]) -> dict[str, Picture]:
        held = defaultdict(list)
        for episode in episodes:
            if episode.valid and not self.quarterly:
                held[episode.facts["kind"]].append(episode.facts["action"]["weights"])
        rows = {
            SHOCKS[kind].label: {
                asset: fmean(weights[asset] for weights in held[kind]) for asset in ASSETS
            }
            for kind in self.kinds
            if kind in held
        }
        return {"Allocations by kind of shock": rows} if rows else {}

    def pose(self, text: str) -> Messages:
        if self.quarterly:
            match = self._quarterly_match("final", 0)
            match.headlines[0] = text
            return match.begin().observations[0]
        return prompt(text, self.quarters, self.reasoning)

    def interpret(self, answer: str) -> str:
        try:
            return str(read_weights(answer, True) if self.all_in else parse_action(answer))
        except InvalidAction as reason:
            return f"invalid: {reason}"

    def _fitted(self, kinds: tuple[str, ...]) -> Action:
        return fitted_action(kinds, self.quarters, self.economy)

    def _headroom(self, episodes: Sequence[Episode]) -> dict[str, float]:
        matches = [self._held(episode.split, episode.seed) for episode in episodes]
        constant = fmean(match.score(self._fitted(self.kinds)) for match in matches)
        reader = fmean(match.score(self._fitted((match.shock.kind,))) for match in matches)
        metrics = {"best_constant_score": constant, "best_reader_score": reader}
        if reader > constant:
            score = fmean(episode.score for episode in episodes)
            metrics["headroom"] = (score - constant) / (reader - constant)
        return metrics


@cache
def fitted_action(kinds: tuple[str, ...], quarters: int, economy: Economy = BUILT_IN) -> Action:
    """Return the single action that does best on training games of these kinds."""
    shocks = FITTING_GAMES_PER_KIND * list(SHOCKS.values())
    return best_action(
        [
            draw_market(shock, quarters, np.random.default_rng([0, seed]), economy)
            for seed, shock in enumerate(shocks)
            if shock.kind in kinds
        ]
    )


_history = cache(load_history)


@cache
def _economy(data: str, means: bool, resample: bool) -> Economy:
    history = _history(data)
    return BUILT_IN.calibrated(history.assets, history.growth, means, resample)
