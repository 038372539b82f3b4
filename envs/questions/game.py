"""A one-turn game that scores 1 for a correct answer, and 0 for a wrong or missing one."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import Field

from playtune import Control, Game, Match, Messages, Outcome, Split, Step
from playtune.toolkit import DecimalMark, Reference, form_of, grade, marked_answer

from .bank import ARITHMETIC, Bank, Check, Item, Reader


@dataclass(frozen=True)
class Question(Match):
    item: Item
    messages: Messages

    def begin(self) -> Step:
        return Step({0: self.messages})

    def step(self, moves: Mapping[int, str]) -> Step:
        given, is_right = grade(moves[0], self.item.reference)
        choices = {label: text for label, text in self.item.reference.choices.items() if text}
        outcome = Outcome(
            score=float(given is not None and is_right),
            valid=given is not None,
            facts={"answer": given, "reference": self.item.answer}
            | ({"choices": choices} if choices else {}),
            action="invalid: no final answer" if given is None else given,
            unit=self.item.unit,  # Repeating a question adds no independent evidence.
            columns={"question": self.item.question, "answer": self.item.answer}
            | {name: cell for name, cell in self.item.row.items() if name != "prompt"},
        )
        return Step(outcomes={0: outcome})


class Questions(Game):
    data: str = ARITHMETIC
    test_data: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    choices_column: str | None = None
    check: Check = "number"
    decimal: DecimalMark | None = None
    instruction: str = "Work it out, then give the final answer on a last line, after ####."
    examples: int = Field(0, ge=0, le=64)
    group_rows: bool = True

    def model_post_init(self, _: Any) -> None:
        _bank.cache_clear()  # A file may have been edited since it was cached.
        _bank(self)

    def match(self, split: Split, seed: int) -> Question:
        items = _bank(self).splits[split]
        item = items[seed % len(items)]
        messages = [*item.messages]
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        for example in reversed(_bank(self).splits["train"][: self.examples]):
            asked = [message for message in example.messages if message["role"] != "system"]
            messages[:0] = [*asked, self._solved(example)]
        if rules := "\n\n".join(filter(None, [system, self.instruction])):
            messages.insert(0, {"role": "system", "content": rules})
        return Question(item, messages)

    def demonstration(self, seed: int) -> Messages:
        question = self.match("train", seed)
        return [*question.messages, self._solved(question.item)]

    def _solved(self, item: Item) -> dict[str, str]:
        """Return the reference answer as an assistant message, without GSM8K's calculator notes."""
        answer = re.sub(r"<<[^<>]*=[^<>]*>>", "", item.answer)
        marked = answer if marked_answer(answer) else f"#### {answer}"
        return {"role": "assistant", "content": (self.examples and item.equation) or marked}

    def interpret(self, answer: str) -> str:
        given = grade(answer, Reference("number" if self.check == "number" else "text", "0")).given
        return given or "invalid: no final answer"

    def controls(self) -> list[Control]:
        """Return a control that gives the most common answer of each form, if the forms are mixed.

        A model that only knows which questions want a letter and which want yes or no has learned
        the format, and not the task.
        """
        splits = _bank(self).splits
        held_out = (*splits["validation"], *splits["final"]) if self.check == "text" else ()
        kinds = {item.question: form_of(item.reference.text) for item in held_out}
        if len(set(kinds.values())) < 2:
            return []
        references = Counter(item.reference.text for item in splits["final"])
        commonest = {form_of(text): text for text, _ in reversed(references.most_common())}

        def answer(messages: Messages) -> str:
            return f"#### {commonest.get(kinds[messages[-1]['content']], '')}"

        return [Control("constant_by_kind", answer)]

    def best_score(self) -> float:
        return 1.0

    def files(self) -> list[Path]:
        return _bank(self).files

    def remarks(self) -> list[str]:
        return _bank(self).remarks


@lru_cache
def _bank(game: Questions) -> Bank:
    columns = game.question_column, game.answer_column, game.choices_column
    reader = Reader(*columns, game.check, game.decimal, game.group_rows)
    return reader.load(game.data, game.test_data)
