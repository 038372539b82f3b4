"""Detects an answer that loops. The watchdog, the metrics and the diagnosis share these tests."""

import re
from collections.abc import Hashable

Tokens = tuple[Hashable, ...]

_PHRASE, _SHORTEST_LOOP, _SHORTEST_REPEAT = 4, 24, 8  # in tokens


def is_looping(tokens: Tokens) -> bool:
    """Tell whether most n-grams in the answer's second half repeat earlier ones."""
    if len(tokens) < _SHORTEST_LOOP:
        return False
    phrases = [tokens[first : first + _PHRASE] for first in range(len(tokens) - _PHRASE + 1)]
    half = len(phrases) // 2
    new = set(phrases[half:]) - set(phrases[:half])
    return len(new) < 0.2 * (len(phrases) - half)


def ends_in_a_loop(tokens: Tokens) -> bool:
    """Tell whether a cut-off answer loops, even if only its last tokens repeat earlier ones."""
    lengths = ((period, max(period, _SHORTEST_REPEAT)) for period in range(1, len(tokens) // 2))
    return is_looping(tokens) or any(
        tokens[-length:] == tokens[-length - period : -period] for period, length in lengths
    )


def rough_tokens(text: str) -> Tokens:
    """Split a text into pieces of about a token's size, for answers whose ids are not stored."""
    return tuple(re.findall(r"[A-Za-z]{1,4}|\S|\n", text))
