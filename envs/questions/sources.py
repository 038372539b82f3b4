"""Reads questions and answers from a file or a dataset. Nothing is dropped in silence."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from playtune import Messages
from playtune.games.rows import as_messages, with_ground_truth
from playtune.utils.records import MOST_CHARACTERS, chat_or_text, is_empty, read_records

from .choices import Choices, choices_in

_QUESTION = ("question", "problem", "prompt", "query", "input", "instruction")
_ANSWER = ("answer", "solution", "target", "completion", "output", "answerkey", "ground_truth")
_BEFORE, _AFTER = ("instruction", "context", "passage", "body"), ("input",)
# As pandas, R, Excel and databases write an empty cell.
_MISSING = ("nan", "NaN", "NA", "#N/A", "NULL")
_NAME_THEM = "name them with game.question_column and game.answer_column"


@dataclass(frozen=True)
class Item:
    origin: str
    question: str
    answer: str
    may_be_continental: bool = False
    """From a table with semicolons, where 1,250 may well be one and a quarter."""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False)
    earlier: Messages = field(default_factory=list, compare=False)
    """The messages before the question."""
    choices: Choices | None = None
    unused: tuple[str, ...] = ()
    """The columns that are in neither the prompt nor the answer."""
    equation: str = ""
    """For a sum as an example. A small model is right far more often if it restates the sum."""

    @property
    def asked(self) -> str:
        """What tells it from the others. A system message does not."""
        said = (each["content"] for each in self.earlier if each["role"] != "system")
        return "\n".join([*said, self.question])


@dataclass(frozen=True)
class Columns:
    question: str | None
    answer: str | None
    choices: str | None = None

    def among(self, names: Iterable[str]) -> tuple[str, str] | None:
        known = set(map(_lower, names))
        question, answer = (
            next((each for each in ([given.casefold()] if given else usual) if each in known), None)
            for given, usual in ((self.question, _QUESTION), (self.answer, _ANSWER))
        )
        return (question, answer) if question and answer else None

    def item(self, origin: str, record: Any, delimiter: str | None = None) -> Item:
        if not isinstance(record, Mapping):
            raise ValueError(f"{origin} is not an object with a question and an answer")
        if not (names := self.among(whole := with_ground_truth(record))):
            raise ValueError(
                f"{origin} has no question and answer among {list(record)!r:.200}. Name them "
                "with game.question_column and game.answer_column"
            )
        row = {_lower(name): value for name, value in whole.items()}
        if delimiter:  # a question such as NA is left to be one
            row = {
                n: None if e.strip() in _MISSING and n not in names else e for n, e in row.items()
            }
            row[names[0]] = chat_or_text(row[names[0]])
        try:
            answer = _cell(row, names[1], is_in_a_table=bool(delimiter))
            (*earlier, last), used = self._prompt(row, *names)
            others = {name: each for name, each in row.items() if name not in used}
            choices, listed = choices_in(others, answer, self.choices and _lower(self.choices))
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
        question = last["content"]
        if isinstance(choices, str):
            question, choices = f"{question}\n\n{choices}", None
        used += [*listed, *["reward_model"] * (names[1] == "ground_truth")]
        unused = tuple(e for e in record if _lower(e) not in used and not is_empty(row[_lower(e)]))
        return Item(origin, question, answer, delimiter == ";", whole, earlier, choices, unused)

    def _prompt(
        self, row: dict[str, Any], question: str, answer: str
    ) -> tuple[Messages, list[str]]:
        """And the columns that it is made of, with the answer's."""
        if isinstance(row[question], list):
            messages, parts = as_messages(row[question]), [question]
            if messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
                raise ValueError(f"its {question} does not end with a user's question. Add one")
        else:
            around = [question] if self.question else [*_BEFORE, question, *_AFTER]
            parts = [e for e in dict.fromkeys(around) if e != answer and _is_text(row.get(e))]
            if question not in (*_BEFORE, *_AFTER) or not parts:
                _cell(row, question)
            texts = dict.fromkeys(_cell(row, each) for each in parts)
            messages = [{"role": "user", "content": "\n\n".join(texts)}]
        if messages[0]["role"] != "system" and _is_text(row.get("system")):
            messages.insert(0, {"role": "system", "content": _cell(row, "system")})
            parts.append("system")
        return messages, [*parts, answer]


def _lower(name: str) -> str:
    return name.strip().casefold()


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float) and not is_empty(value)


def _cell(row: Mapping[str, Any], name: str, is_in_a_table: bool = False) -> str:
    if not _is_text(value := row[name]):
        raise ValueError(f"its {name} is {value!r:.100}. Write one")
    if len(text := str(value).strip()) > MOST_CHARACTERS:
        raise ValueError(f"its {name} is over {MOST_CHARACTERS:,} characters. Shorten it")
    if is_in_a_table and text in _MISSING:
        raise ValueError(
            f"its {name} is {text}, which marks a missing value. Write one, or if that is the "
            "answer, put #### before it"
        )
    return text


def read_file(path: Path, columns: Columns) -> list[Item]:
    records = read_records(path, columns.among, "a question and an answer", _NAME_THEM)
    return [columns.item(*each) for each in records]


def read_dataset(name: str, columns: Columns) -> tuple[list[Item], list[Item]]:
    """`owner/name` or `owner/name:configuration`. Returns its train and test splits."""
    from datasets import load_dataset

    try:
        splits = load_dataset(*name.split(":", 1))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is neither a file nor a dataset that loads ({cause})") from None
    train, test = (
        _numbered(f"{name} {each}", splits.get(each, ()), columns) for each in ("train", "test")
    )
    return train, test


def _numbered(source: str, records: Iterable[Any], columns: Columns) -> list[Item]:
    return [columns.item(f"{source}, row {row}", each) for row, each in enumerate(records, 1)]
