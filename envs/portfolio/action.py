"""The player's action, and how it is read from an answer."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

ASSETS = ("TECH", "OIL", "GREEN", "REAL_ESTATE", "BONDS")
BETS = ("status_quo", "green_leaps", "carbon_priced", "inflationary", "fragmentation")
LIMITS = {"infra_commit": 0.2, "carbon_offset_buy": 0.1, "put_hedge": 0.05}
MAX_ANSWER_CHARACTERS = 50_000

_OPEN, _CLOSE = "<reasoning>", "</reasoning>"
_OBJECT_START = re.compile(r'\{\s*"')


class InvalidAction(ValueError):
    pass


@dataclass(frozen=True)
class Action:
    weights: tuple[float, ...] = (0.2,) * 5
    infra_commit: float = 0.0
    carbon_offset_buy: float = 0.0
    put_hedge: float = 0.0
    tech_bet: str = "status_quo"

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "weights": dict(zip(ASSETS, self.weights, strict=True))}

    def __str__(self) -> str:
        held = sorted(zip(self.weights, ASSETS, strict=True), reverse=True)
        parts = [f"{asset} {weight:.0%}" for weight, asset in held if weight]
        parts += [f"{name} {getattr(self, name):g}" for name in LIMITS]
        return ", ".join([*parts, f"tech_bet {self.tech_bet}"])


def has_reasoning(answer: str) -> bool:
    reasoning, closed, _ = answer.partition(_OPEN)[2].partition(_CLOSE)
    return bool(closed and reasoning.strip())


def parse_action(answer: str) -> Action:
    """Parse the last JSON object with `weights` after the reasoning, or raise InvalidAction."""
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise InvalidAction(f"the answer is longer than {MAX_ANSWER_CHARACTERS} characters")
    if _OPEN in (conclusion := answer.rpartition(_CLOSE)[2]):
        # Any JSON in unclosed reasoning is only a draft.
        raise InvalidAction("the reasoning is not closed")
    fields = _last_action_object(conclusion)
    if unknown := fields.keys() - {"weights", "tech_bet", *LIMITS}:
        raise InvalidAction(f"unknown field {min(unknown)!r}")
    amounts = {name: _number(name, fields.get(name, 0.0)) for name in LIMITS}
    for name, amount in amounts.items():
        if not 0 <= amount <= LIMITS[name]:
            raise InvalidAction(f"{name} must be between 0 and {LIMITS[name]}")
    bet = fields.get("tech_bet", "status_quo")
    if bet not in BETS:
        raise InvalidAction(f"tech_bet must be one of {', '.join(BETS)}")
    return Action(_weights(fields["weights"]), **amounts, tech_bet=bet)


def _last_action_object(text: str) -> dict[str, Any]:
    decoder = json.JSONDecoder(parse_int=float, object_pairs_hook=_without_repeats)
    last, position = None, 0
    while start := _OBJECT_START.search(text, position):
        try:
            candidate, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            position = max(error.pos, start.end())
        except RecursionError:
            raise InvalidAction("the JSON is nested too deeply") from None
        else:
            last = candidate if "weights" in candidate else last
    if last is None:
        raise InvalidAction('no JSON object with "weights" follows the reasoning')
    return dict(last)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise InvalidAction("a JSON key is given twice")
    return fields


def _weights(written: Any) -> tuple[float, ...]:
    if isinstance(written, dict):
        if unknown := written.keys() - set(ASSETS):
            raise InvalidAction(f"unknown asset {min(unknown)!r}")
        written = [written.get(asset, 0.0) for asset in ASSETS]
    if not isinstance(written, list) or len(written) != len(ASSETS):
        raise InvalidAction("weights must be given by asset name, or as a list of five")
    weights = [max(0.0, _number("each weight", weight)) for weight in written]
    if not (largest := max(weights)):
        raise InvalidAction("no weight is above zero")
    # Scale the weights first, so that their sum cannot overflow.
    weights = [weight / largest for weight in weights]
    return tuple(weight / sum(weights) for weight in weights)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, float) or not math.isfinite(value):
        raise InvalidAction(f"{name} must be a finite number")
    return value
