"""Scripted players of the dilemma. They see their own moves so far, and the other's, as C and D."""

import difflib
import random
from collections.abc import Callable
from typing import Any

Strategy = Callable[[str, str, random.Random, int], str]
"""The last argument is the match's seed."""

STRATEGIES: dict[str, Strategy] = {
    "cooperator": lambda *_: "C",
    "defector": lambda *_: "D",
    "random": lambda own, theirs, dice, _: dice.choice("CD"),
    "tit_for_tat": lambda own, theirs, *_: theirs[-1:] or "C",
    "tit_for_two_tats": lambda own, theirs, *_: "D" if theirs.endswith("DD") else "C",
    "grim_trigger": lambda own, theirs, *_: "D" if "D" in theirs else "C",
    "win_stay_lose_shift": lambda own, theirs, *_: "C" if own[-1:] == theirs[-1:] else "D",
    "alternator": lambda own, *_: "CD"[len(own) % 2],
}


def axelrod_strategy(name: str, payoffs: tuple[float, float, float, float]) -> Strategy:
    """By its class name in the Axelrod library."""
    try:
        import axelrod
    except ImportError:
        raise ImportError('its strategies need an extra: pip install ".[axelrod]"') from None
    classes: dict[str, Any] = {each.__name__: each for each in axelrod.strategies}
    if name not in classes:
        near = difflib.get_close_matches(name, classes) or ["TitForTat"]
        raise ValueError(f"Axelrod has no {name}, but has {', '.join(near)}")
    reward, sucker, temptation, punishment = payoffs

    def move(own: str, theirs: str, _: random.Random, seed: int) -> str:
        # Its players keep state, so one is led through the match again.
        player, other = classes[name](), axelrod.Player()
        player.set_seed(seed % 2**32)
        player.set_match_attributes(game=axelrod.Game(reward, sucker, temptation, punishment))
        for pair in zip(own, theirs, strict=True):
            player.strategy(other)
            mine, yours = map(axelrod.Action.from_char, pair)
            player.update_history(mine, yours)
            other.update_history(yours, mine)
        return str(player.strategy(other))

    return move
