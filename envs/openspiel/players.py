"""The scripted players of OpenSpiel's games. None is used as a teacher unless the user asks."""

import random
from collections.abc import Callable
from statistics import fmean
from typing import Any

from .match import SpielMatch

_VALUES: dict[tuple[Any, ...], float] = {}


def at_random(match: SpielMatch, seat: int, rng: random.Random) -> str:
    return match.text.move(match.state, seat, rng.choice(match.state.legal_actions(seat)))


def perfect(match: SpielMatch, seat: int, rng: random.Random) -> str:
    """Play a random one of the minimax-optimal moves."""
    return match.text.move(match.state, seat, rng.choice(_best(match.state, seat, min)))


def exploiting(match: SpielMatch, seat: int, rng: random.Random) -> str:
    """Play the move that does best against random replies."""
    return match.text.move(match.state, seat, rng.choice(_best(match.state, seat, fmean)))


def at_equilibrium(match: SpielMatch, seat: int, rng: random.Random) -> str:
    """Play the equilibrium of Kuhn poker in which the first seat bluffs with 1/6 of its Jacks."""
    from pyspiel import kuhn_poker

    probs = kuhn_poker.get_optimal_policy(1 / 6).action_probabilities(match.state)
    return match.text.move(match.state, seat, *rng.choices(list(probs), list(probs.values())))


def _best(state: Any, seat: int, reply: Callable[..., float]) -> list[int]:
    values = {action: _value(state.child(action), seat, reply) for action in state.legal_actions()}
    return [action for action, value in values.items() if value == max(values.values())]


def _value(state: Any, seat: int, reply: Callable[..., float]) -> float:
    if state.is_terminal():
        return float(state.returns()[seat])
    if (key := (str(state.get_game()), str(state), seat, reply)) not in _VALUES:
        values = [_value(state.child(action), seat, reply) for action in state.legal_actions()]
        _VALUES[key] = max(values) if state.current_player() == seat else reply(values)
    return _VALUES[key]
