"""The model as a player that chooses among legal moves. It reads them, and decodes none."""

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
    """What the model has written so far, which is its reasoning or nothing."""
    texts: tuple[str, ...]

    @property
    def key(self) -> tuple[Ids, tuple[str, ...]]:
        return self.begun.prompt_ids + self.begun.answer_ids, self.texts


@dataclass(frozen=True)
class ChoosingPlayer(Exchanging):
    """Draws a move by the model's probabilities of the legal answers, renormalised.

    A decision without legal moves is decoded freely. The player remembers what it has read, so it
    must not outlive its weights.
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
        begun = self._begun([decision for decision, _ in listed])
        questions = {}
        for (decision, texts), turn in zip(listed, begun, strict=True):
            if turn and self._can_choose(turn):
                questions[id(decision)] = decision, _Question(turn, texts)
            else:
                answered.append((decision, turn))
        self._read_new([question for _, question in questions.values()])
        return answered + [(each, self._choose(each, asked)) for each, asked in questions.values()]

    def _begun(self, decisions: list[Decision]) -> list[Turn | None]:
        if self.model.chat.thinking:
            return [turn and self._reasoning_of(turn) for turn in self.model.answer(decisions)]
        requests = self.model.requests(decisions)
        return [
            Turn(decision.messages, "", requests[index].prompt) if index in requests else None
            for index, decision in enumerate(decisions)
        ]

    def _reasoning_of(self, turn: Turn) -> Turn:
        """Cut an answer off where its reasoning ends, if it does end."""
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

    def _read_new(self, questions: Sequence[_Question]) -> None:
        new = {each.key: each for each in questions if each.key not in self._read}
        samples = [Sample(key[0], ids) for key, each in new.items() for ids in self._answers(each)]
        assert self.model.read
        found = iter(self.model.read(samples) if samples else ())
        for key, question in new.items():
            self._read[key] = tuple(next(found) for _ in question.texts)

    def _choose(self, decision: Decision, question: _Question) -> Turn:
        (begun, texts), logprobs = question, self._read[question.key]
        if not np.isfinite(policy := log_softmax(logprobs)).all():
            raise TrainingStopped(
                "The model's outputs are no longer finite. Lower the learning rate."
            )
        [chosen] = random.Random(decision.seed).choices(range(len(texts)), np.exp(policy))
        answers = self._answers(question)
        ids, has_reasoned = answers[chosen], bool(begun.answer_ids)
        own_logprobs = float(policy[chosen]), *[0.0] * len(ids[1:])
        return replace(
            begun,
            text=begun.text + _AFTER_REASONING * has_reasoned + texts[chosen],
            answer_ids=begun.answer_ids + ids,
            sampler_logprobs=begun.sampler_logprobs + own_logprobs,
            conclusion=texts[chosen] if has_reasoned else None,
            legal=LegalMoves(texts, question.key[0], answers, logprobs, chosen),
        )


def choice_ids(chat: Chat, text: str, longest: int) -> Ids:
    """Return a legal answer's tokens, if the model could also write it when it decodes freely."""
    ids = chat.answer_ids(text)
    if not chat.stop_ids.isdisjoint(ids[:-1]):
        raise ConfigError(
            f"The legal move {text!r:.100} holds the model's end token. Word it otherwise."
        )
    if len(ids) > longest:
        raise ConfigError(
            f"The legal move {text!r:.100} takes {len(ids)} tokens with its end token, and "
            f"max_answer_tokens is {longest}, so the final games would cut it off. Raise that."
        )
    return ids
