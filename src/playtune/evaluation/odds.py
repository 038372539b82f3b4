"""How likely a player is to give each answer in a situation."""

import math
from collections import Counter
from collections.abc import Mapping

from playtune.games.loop import Decision, Player
from playtune.games.types import Messages, Turn
from playtune.seeds import derive_seed

SAMPLES = 128
_NEARLY_ALL = 0.95

Odds = dict[str, dict[str, float]]


def answer_odds(player: Player, situations: Mapping[str, Messages], is_greedy: bool) -> Odds:
    count = 1 if is_greedy else SAMPLES
    decisions = [
        Decision(messages, derive_seed(name, number))
        for name, messages in situations.items()
        for number in range(count)
    ]
    turns = player.answer(decisions) if decisions else []
    return {
        name: _odds([turn for turn in turns[index * count : (index + 1) * count] if turn])
        for index, name in enumerate(situations)
    }


def _odds(turns: list[Turn]) -> dict[str, float]:
    """From the sampler's own probabilities if the answers seen have nearly all; else by count."""
    exact: dict[str, float] = {}
    for turn in {each.answer_ids: each for each in turns}.values():
        exact[turn.text] = exact.get(turn.text, 0) + math.exp(sum(turn.sampler_logprobs))
    weights = exact if sum(exact.values()) > _NEARLY_ALL else Counter(each.text for each in turns)
    return {text: weight / sum(weights.values()) for text, weight in weights.items()}
