"""A player that has the model score every legal move and samples one, instead of decoding."""

import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from playtune.games.loop import Decision, Exchanging
from playtune.games.types import LegalMoves, Turn
from playtune.models.chat import Chat
from playtune.models.player import ModelPlayer
from playtune.models.samples import Ids, Sample
from playtune.models.templates import END_OF_THINKING
from playtune.utils.errors import ConfigError, TrainingStopped

_AFTER_REASONING = "\n\n"


class _Question(NamedTuple):
    begun: Turn
    """The turn so far, which holds the model's reasoning or no answer tokens at all."""
    texts: tuple[str, ...]

    @property
    def key(self) -> tuple[Ids, tuple[str, ...]]:
        return self.begun.prompt_ids + self.begun.answer_ids, self.texts


@dataclass(frozen=True)
class ChoosingPlayer(Exchanging):
    """Samples a move from the model's probabilities of the legal answers, renormalised.

    A decision that lists no legal moves is decoded freely. The player caches log-probabilities, so
    do not use it after the weights have changed.
    """

    model: ModelPlayer
    moves_of: Callable[[Decision], Sequence[str]]
    longest_answer: int
    _ids: dict[str, Ids] = field(default_factory=dict)
    _read: dict[tuple[Ids, tuple[str, ...]], tuple[float, ...]] = field(default_factory=dict)

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        answered = [*self.exchange(decisions), *self.model.finish()]
        turns = {id(decision): turn for decision, turn in answered}
        return [turns[id(decision)] for decision in decisions]

    def exchange(self, decisions: Sequence[Decision]) -> list[tuple[Decision, Turn | None]]:
        moves = [(decision, tuple(self.moves_of(decision))) for decision in decisions]
        if not (listed := [(decision, texts) for decision, texts in moves if texts]):
            return self.model.exchange(decisions)
        free = [decision for decision, texts in moves if not texts]
        answered = [*(self.model.exchange(free) if free else ()), *self.model.finish()]
        begun = self._begin_turns([decision for decision, _ in listed])
        questions = {}
        for (decision, texts), turn in zip(listed, begun, strict=True):
            if turn and self._can_choose(turn):
                questions[id(decision)] = decision, _Question(turn, texts)
            else:
                answered.append((decision, turn))
        self._score_uncached([question for _, question in questions.values()])
        return answered + [
            (decision, self._choose(decision, question))
            for decision, question in questions.values()
        ]

    def _begin_turns(self, decisions: list[Decision]) -> list[Turn | None]:
        if self.model.chat.thinking:
            return [turn and self._reasoning_of(turn) for turn in self.model.answer(decisions)]
        requests = self.model.requests(decisions)
        return [
            Turn(decision.messages, "", requests[index].prompt) if index in requests else None
            for index, decision in enumerate(decisions)
        ]

    def _reasoning_of(self, turn: Turn) -> Turn:
        """Cut an answer off at the end of its reasoning. Unfinished reasoning is kept whole."""
        chat, ids = self.model.chat, turn.answer_ids
        if END_OF_THINKING not in turn.text:
            return turn
        end = bisect_left(
            range(len(ids)), True, key=lambda at: END_OF_THINKING in chat.answer_text(ids[:at])
        )
        return replace(
            turn,
            text=chat.answer_text(ids[:end]),
            answer_ids=ids[:end],
            sampler_logprobs=turn.sampler_logprobs[:end],
            truncated=False,
        )

    def _can_choose(self, begun: Turn) -> bool:
        return not begun.answer_ids or END_OF_THINKING in begun.text

    def _answers(self, question: _Question) -> tuple[Ids, ...]:
        gap = _AFTER_REASONING * bool(question.begun.answer_ids)
        for text in (text for text in question.texts if gap + text not in self._ids):
            self._ids[gap + text] = choice_ids(self.model.chat, gap + text, self.longest_answer)
        return tuple(self._ids[gap + text] for text in question.texts)

    def _score_uncached(self, questions: Sequence[_Question]) -> None:
        uncached = {
            question.key: question for question in questions if question.key not in self._read
        }
        samples = [
            Sample(key[0], ids)
            for key, question in uncached.items()
            for ids in self._answers(question)
        ]
        assert self.model.read
        logprobs = iter(self.model.read(samples) if samples else ())
        for key, question in uncached.items():
            self._read[key] = tuple(next(logprobs) for _ in question.texts)

    def _choose(self, decision: Decision, question: _Question) -> Turn:
        (begun, texts), logprobs = question, self._read[question.key]
        if not np.isfinite(policy := log_softmax(logprobs)).all():
            raise TrainingStopped(
                "The model's outputs are no longer finite (NaN or inf). Lower the learning rate."
            )
        [chosen] = random.Random(decision.seed).choices(range(len(texts)), np.exp(policy))
        answers = self._answers(question)
        ids, has_reasoned = answers[chosen], bool(begun.answer_ids)
        move_logprobs = float(policy[chosen]), *[0.0] * len(ids[1:])
        return replace(
            begun,
            text=begun.text + _AFTER_REASONING * has_reasoned + texts[chosen],
            answer_ids=begun.answer_ids + ids,
            sampler_logprobs=begun.sampler_logprobs + move_logprobs,
            conclusion=texts[chosen] if has_reasoned else None,
            legal=LegalMoves(texts, question.key[0], answers, logprobs, chosen),
        )


def choice_ids(chat: Chat, text: str, longest: int) -> Ids:
    """Return a legal move's token ids. Refuse a move that free decoding could not produce."""
    ids = chat.answer_ids(text)
    if not chat.stop_ids.isdisjoint(ids[:-1]):
        raise ConfigError(
            f"The legal move {text!r:.100} contains the model's end token. Reword the move."
        )
    if len(ids) > longest:
        raise ConfigError(
            f"The legal move {text!r:.100} takes {len(ids)} tokens with its end token, and "
            f"max_answer_tokens is {longest}, so the final games would cut it off. "
            "Raise max_answer_tokens."
        )
    return ids
