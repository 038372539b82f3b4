"""Reads the questions and splits them.

Questions that count as the same game stay in one split. The splits do not depend on the order of
the rows.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from playtune import Messages, Split, toolkit
from playtune.toolkit import Prompt, Record, Reference, naming, read_reference

ARITHMETIC = "arithmetic"
Check = Literal["number", "text", "expression"]
_QUESTION = ("question", "problem", "prompt", "query", "input", "instruction")
_ANSWER = ("answer", "solution", "target", "completion", "output", "answerkey", "ground_truth")
_NAME_THEM = "name them with game.question_column and game.answer_column"


@dataclass(frozen=True)
class Item:
    origin: str
    messages: Messages
    answer: str
    """The answer as the row has it, which may be a whole solution."""
    reference: Reference
    wordings: toolkit.RowKeys
    row: Mapping[str, Any] = field(default_factory=dict)
    equation: str = ""
    """An arithmetic question with its result, for use as a few-shot example.

    A small model is right far more often if it restates the sum.
    """
    unit: str = ""
    """The question that represents all questions that count as the same game."""

    @property
    def question(self) -> str:
        return self.messages[-1]["content"]

    @property
    def asked(self) -> str:
        """The text that identifies the question, which is every message but the system message."""
        return "\n".join(
            message["content"] for message in self.messages if message["role"] != "system"
        )

    @property
    def key(self) -> int:
        """The hash that orders the questions. Stored runs depend on it, so it must not change."""
        text = toolkit.plain(self.asked).encode(errors="replace")
        return int.from_bytes(hashlib.sha256(text).digest()[:8])


class Bank(NamedTuple):
    splits: dict[Split, list[Item]]
    files: list[Path]
    remarks: list[str]


class _Read(NamedTuple):
    origin: str
    row: Mapping[str, Any]
    prompt: Prompt
    answer: Any
    unused: list[str]


class Reader(NamedTuple):
    question_column: str | None
    answer_column: str | None
    choices_column: str | None
    check: Check
    decimal: toolkit.DecimalMark | None
    group_rows: bool

    @property
    def answers(self) -> Sequence[str]:
        return [self.answer_column] if self.answer_column else _ANSWER

    def columns_among(self, names: list[str]) -> tuple[str, str] | None:
        wanted = [self.question_column] if self.question_column else _QUESTION
        question, answer = (
            toolkit.column_among(names, candidates) for candidates in (wanted, self.answers)
        )
        return (question, answer) if question and answer else None

    def load(self, data: str, test_data: str | None) -> Bank:
        wanted = toolkit.Wanted(
            self.columns_among, "a question and an answer", _NAME_THEM, most_bytes=512 * 2**20
        )
        train, test, remarks = toolkit.train_and_test(
            _sums() if data == ARITHMETIC else data, test_data, wanted, self.answers
        )
        reads = [self._read(record) for source in (train, test or ()) for record in source]
        labelling = toolkit.labelling_of(
            [
                (read.origin, read.prompt.choices, toolkit.reference_text(read.answer))
                for read in reads
                if read.prompt.choices
            ]
        )
        items = [self._item(read, labelling, data == ARITHMETIC) for read in reads]
        unused = toolkit.listed(name for read in reads for name in read.unused)
        splits, split_remarks = _split(
            items[: len(train)], items[len(train) :], unused, self.group_rows
        )
        return Bank(
            splits, [*train.files, *(test.files if test else ())], [*split_remarks, *remarks]
        )

    def _read(self, record: Record) -> _Read:
        row = toolkit.as_row(record)
        with naming(record.origin):
            if not (names := self.columns_among(list(row))):
                raise ValueError(
                    f"it has no question and answer among the columns {list(row)!r:.200}: "
                    f"{_NAME_THEM}"
                )
            written = row[names[1]]
            if toolkit.is_empty(
                answer := toolkit.read_answer(written, record.delimiter, self.decimal)
            ):
                if answer is not written:
                    raise ValueError(
                        f"its {names[1]} is {written}, which marks a missing value. Fill in the "
                        "answer. If that text is the answer, put #### before it"
                    )
                raise ValueError(f"its {toolkit.lower(names[1])} is {written!r}. Fill it in")
            toolkit.reference_text(answer)  # Call this here, so that any error names this row.
            prompt = toolkit.build_prompt(
                row,
                *names,
                is_in_a_table=bool(record.delimiter),
                with_passage=not self.question_column,
                choices_column=self.choices_column,
            )
            if (
                prompt.messages[-1]["role"] == "system"
                or not prompt.messages[-1]["content"].strip()
            ):
                raise ValueError(f"its {names[0]} does not end with a user's question. Add one")
        used = [*prompt.columns, toolkit.lower(names[1]), "reward_model"]
        cells = {name: cell for name, cell in row.items() if toolkit.lower(name) not in used}
        unused = [name for name, cell in cells.items() if not toolkit.is_empty(cell)]
        return _Read(record.origin, row, prompt, answer, unused)

    def _item(self, read: _Read, labelling: toolkit.Labelling, is_a_sum: bool) -> Item:
        messages, choices = read.prompt.with_choices(labelling)
        answer = toolkit.reference_text(read.answer).strip()
        with naming(read.origin):
            try:
                kind: Any = "math" if self.check == "expression" else self.check
                reference = read_reference(read.answer, kind=kind, choices=choices)
            except ValueError as error:
                others = ", or set game.decimal=, or game.check=text or game.check=expression"
                raise ValueError(f"{error}{others * (self.check == 'number')}") from None
        keys = read.prompt.keys(messages, read.row)
        if is_a_sum:
            equation = f"{messages[0]['content'].removeprefix('What is ')[:-1]} = {answer}"
            return Item(ARITHMETIC, messages, answer, reference, keys, equation=equation)
        return Item(read.origin, messages, answer, reference, keys, read.row)


def _split(
    train: list[Item], test: list[Item], unused: str, group_rows: bool
) -> tuple[dict[Split, list[Item]], list[str]]:
    """Return the questions of each split, and remarks on repeats, unused columns and leaks."""
    hashes = [[item.key for item in items] for items in (train, test)]
    keys = list(map(toolkit.Keys, hashes, hashes))
    if group_rows:
        wordings = [[item.wordings for item in items] for items in (train, test)]
        keys = toolkit.keys_by_game(hashes, wordings)
    indices, units = toolkit.deal(*keys), {item.key: item.asked for item in reversed(train + test)}
    train, test = (
        [
            replace(item, unit=units[int(game)])
            for item, game in zip(items, source_keys.games, strict=True)
        ]
        for items, source_keys in zip((train, test), keys, strict=True)
    )
    splits: dict[Split, list[Item]] = {
        "train": [train[index] for index in indices.train],
        "validation": [train[index] for index in indices.validation],
        "final": [(test or train)[index] for index in indices.final],
    }
    distinct = sum(map(len, splits.values()))
    if not all(splits.values()):
        raise ValueError(f"{distinct} different questions are too few to hold some out. Add more")
    counts = ", ".join(f"{len(items):,} {name}" for name, items in splits.items())
    remarks = [f"Questions: {counts}."]
    if repeats := len(train) + len(test) - distinct - len(indices.leaked):
        remarks.append(f"{repeats} repeated questions count once.")
        if disputed := [*_disputed(train), *_disputed(test)]:
            remarks.append(
                f"{len(disputed)} of them come with another answer, such as {disputed[0].origin}. "
                "The first answer counts."
            )
    if unused:
        remarks.append(f"Rewards get these columns, and prompts do not: {unused}.")
    if len(indices.leaked):
        remarks.append(
            f"{len(indices.leaked)} test questions are in the training data too, such as "
            f"{train[indices.leaked[0]].origin}. They are left out of training."
        )
    return splits, remarks


def _disputed(items: list[Item]) -> list[Item]:
    """Return the repeated questions whose answer differs from that in the question's first row."""
    first: dict[int, str] = {}
    answers = ((item, toolkit.plain(item.reference.text)) for item in items)
    return [item for item, answer in answers if first.setdefault(item.key, answer) != answer]


def _sums() -> list[dict[str, Any]]:
    return [
        {"question": f"What is {first} {sign} {second}?", "answer": result}
        for first in range(50)
        for second in range(first + 1)
        for sign, result in (("+", first + second), ("-", first - second))
    ]
