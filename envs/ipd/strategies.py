"""Scripted players of the dilemma. Each sees both seats' past moves, as strings of C and D."""

import difflib
import random
from collections.abc import Callable
from typing import Any

Strategy = Callable[[str, str, random.Random, int], str]
"""A function from its own moves, the opponent's moves, an RNG and the match's seed to a move."""

STRATEGIES: dict[str, Strategy] = {
    "cooperator": lambda *_: "C",
    "defector": lambda *_: "D",
    "random": lambda ours, theirs, rng, _: rng.choice("CD"),
    "tit_for_tat": lambda ours, theirs, *_: theirs[-1:] or "C",
    "tit_for_two_tats": lambda ours, theirs, *_: "D" if theirs.endswith("DD") else "C",
    "grim_trigger": lambda ours, theirs, *_: "D" if "D" in theirs else "C",
    "win_stay_lose_shift": lambda ours, theirs, *_: "C" if ours[-1:] == theirs[-1:] else "D",
    "alternator": lambda ours, *_: "CD"[len(ours) % 2],
}


def axelrod_strategy(name: str, payoffs: tuple[float, float, float, float]) -> Strategy:
    """Return the strategy that has this class name in the Axelrod library."""
    try:
        import axelrod
    except ImportError:
        raise ImportError('Axelrod is missing. Run: pip install ".[axelrod]"') from None
    classes: dict[str, Any] = {cls.__name__: cls for cls in axelrod.strategies}
    if name not in classes:
        near = difflib.get_close_matches(name, classes) or ["TitForTat"]
        raise ValueError(f"Axelrod has no strategy {name}. Try {', '.join(near)}")
    reward, sucker, temptation, punishment = payoffs

    def move(ours: str, theirs: str, _: random.Random, seed: int) -> str:
        # Axelrod's players keep state, so replay the match so far to a new player.
        player, other = classes[name](), axelrod.Player()
        player.set_seed(seed % 2**32)
        player.set_match_attributes(game=axelrod.Game(reward, sucker, temptation, punishment))
        for pair in zip(ours, theirs, strict=True):
            player.strategy(other)
            mine, yours = map(axelrod.Action.from_char, pair)
            player.update_history(mine, yours)
            other.update_history(yours, mine)
        return str(player.strategy(other))

    return move
