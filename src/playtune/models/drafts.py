"""Guesses how an answer will continue, from the answers of recent steps.

A sampler checks such a draft in one forward pass. It still draws every token from the model, so a
wrong draft costs time but never changes the distribution.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from playtune.games.types import Turn
from playtune.models.samples import Ids

LONGEST_DRAFT = 8
LONGEST_CONTEXT = 12
MOST_KEPT_TOKENS = 16_384
_CONTEXTS = (LONGEST_CONTEXT, 6, 3, 1)
_END = -1  # This stands for an answer's last token, which no forward pass has to read.
_GRADES = 8

Answer = tuple[Ids, Ids]
"""The last tokens of a prompt, and its answer."""


class _Guess(NamedTuple):
    token: int
    kind: tuple[int, int]
    """The length of the context, and a grade for how consistently the token followed it."""


@dataclass(frozen=True)
class Drafter:
    answers: tuple[Answer, ...] = ()
    """Recent answers, oldest first."""

    def after(self, turns: Iterable[Turn]) -> "Drafter":
        """Return a drafter that also knows these turns, and has forgotten the oldest ones."""
        new = ((turn.prompt_ids[-LONGEST_CONTEXT:], turn.answer_ids) for turn in turns)
        kept, room = [], MOST_KEPT_TOKENS
        for ending, answer in reversed([*self.answers, *new]):
            if (room := room - len(answer)) < 0:
                break
            kept.append((ending, answer))
        return Drafter(tuple(reversed(kept)))

    def draft(self, ids: Sequence[int], running: int, pass_cost: int) -> Ids:
        """Return the tokens after `ids` that are likely enough to be worth computing.

        `running` answers share each forward pass, whose fixed cost is that of `pass_cost` tokens. A
        right token saves one answer's share of that cost, and a wrong token wastes one token.
        """
        so_far, chance = tuple(ids[-LONGEST_CONTEXT:]), 1.0
        drafted: list[int] = []
        while len(drafted) < LONGEST_DRAFT and (guess := self._table.guess(so_far)):
            chance *= self._hit_rates.get(guess.kind, 0.0)
            if guess.token == _END or chance * pass_cost < (1 - chance) * running:
                break
            drafted.append(guess.token)
            so_far += (guess.token,)
        return tuple(drafted)

    @cached_property
    def _table(self) -> "_Table":
        return _Table(self.answers)

    @cached_property
    def _hit_rates(self) -> dict[tuple[int, int], float]:
        """Measure how often each kind of guess is right, on answers that it was not made from.

        A model that does not repeat itself therefore gets no drafts, and is not slowed down.
        """
        split = 2 * len(self.answers) // 3
        older, tries, hits = _Table(self.answers[:split]), Counter[Any](), Counter[Any]()
        for context, token, copies in _places(self.answers[split:]):
            if guess := older.guess(context):
                tries[guess.kind] += copies
                hits[guess.kind] += copies * (guess.token == token)
        return {kind: hits[kind] / (count + 1) for kind, count in tries.items()}


class _Table:
    """An n-gram model that guesses the commonest follower of the longest context that it knows."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        followers: dict[Ids, dict[int, int]] = defaultdict(dict)
        for context, token, copies in _places(answers):
            for length in _CONTEXTS:
                counts = followers[context[-length:]]
                counts[token] = counts.get(token, 0) + copies
        self._followers = dict(followers)

    def guess(self, ids: Ids) -> _Guess | None:
        for length in _CONTEXTS:
            if counts := self._followers.get(ids[-length:]):
                token = max(counts, key=counts.__getitem__)
                return _Guess(
                    token, (length, _GRADES * counts[token] // (sum(counts.values()) + 1))
                )
        return None


def _places(answers: Sequence[Answer]) -> Iterator[tuple[Ids, int, int]]:
    """Yield each answer token with the context before it, and the number of equal answers."""
    for (ending, answer), copies in Counter(answers).items():
        ids = (*ending, *answer[:-1], _END)
        # An answer's first token is never drafted, since reading the prompt already gives it.
        for place in range(len(ending) + 1, len(ids)):
            yield ids[max(place - LONGEST_CONTEXT, 0) : place], ids[place], copies
