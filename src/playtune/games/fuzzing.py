"""Plays odd answers against a game and its rewards, to find one that breaks them."""

import random
import re
from collections.abc import Sequence

from playtune.games.loop import ScriptedPlayer, play
from playtune.games.rewards import Reward
from playtune.games.types import Episode, Game

# What breaks parsers: structure, numbers at their limits, and characters that are not as they seem.
_PIECES = (
    *"{}[]()<>\"',:\\%$ \n\t\r\0\x1b-+.e0",
    *("NaN", "Infinity", "-Infinity", "null", "true", "-0.0", "1e999", "1e-999", "5e-324", "1e308"),
    *("9" * 5000, "0x10", "1_0", "1/0", "\\u0000", "\\ud800", "{0}", "%s", "{}", "[]", '""'),
    *"\u00b2\u0663\uff11\u00bd\u2212\u0130\u00df\u202e\u2028\ufeff\ufffd\u0301\U0001f600",
)
_WORD = re.compile(r"\d+(?:\.\d+)?|\w+|.", re.DOTALL)
_LONGEST = 60_000


def fuzz(game: Game, rewards: Sequence[Reward], seed: int, count: int) -> list[Episode]:
    """Give it a guarded game, so that a fault stops it with the answer."""
    seeds = range(seed * count, (seed + 1) * count)
    episodes = play(game, "train", seeds, [odd_player(game, seed)] * game.seats, seed)
    for reward in rewards:
        reward(episodes)
    return episodes


def odd_player(game: Game, seed: int, longest: int = _LONGEST) -> ScriptedPlayer:
    dice = random.Random(seed)
    taught = (
        message for each in range(16) for message in game.demonstration(16 * seed + each) or ()
    )
    examples = [each["content"] for each in taught if each["role"] == "assistant"] or [""]
    return ScriptedPlayer(lambda seen: _odd_answer(dice, examples, seen[-1]["content"])[:longest])


def _odd_answer(dice: random.Random, examples: Sequence[str], prompt: str) -> str:
    """A good answer or the prompt, slightly damaged. Near misses reach furthest into a parser."""
    words = _WORD.findall(dice.choices([dice.choice(examples), prompt, ""], [8, 1, 1])[0])
    for _ in range(dice.choice([0, 1, 1, 1, 2, 3, 10])):
        numbers = [index for index, word in enumerate(words) if word[:1].isdigit()]
        aimed = numbers and dice.random() < 0.4
        start = dice.choice(numbers) if aimed else dice.randint(0, len(words))
        stop = start + (1 if aimed else dice.choice([0, 1, 1, 5, len(words)]))
        words[start:stop] = dice.choice(
            [
                [],
                [dice.choice(_PIECES)],
                [dice.choice(_PIECES) * dice.choice([2, 3000])],
                [repr(dice.choice([-1, 1]) * 10 ** dice.uniform(-4, 2))],
                ["".join(words[start:stop])[:_LONGEST] * dice.choice([2, 50])],
                _WORD.findall(dice.choice(examples))[start:],
            ]
        )
    return "".join(words)[:_LONGEST]
