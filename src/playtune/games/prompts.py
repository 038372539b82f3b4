"""Builds a row's prompt from its question, its passage and its choices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from playtune.games.messages import read_prompt
from playtune.games.sameness import RowKeys, asked, row_keys
from playtune.games.types import Messages
from playtune.rows.cells import MISSING, MOST_CHARACTERS, is_empty
from playtune.rows.choices import Choices, Labelling, choices_in, may_hold_choices, shown
from playtune.rows.columns import lower

_PASSAGES = ("context", "passage", "body")
_BEFORE, _AFTER = ("instruction", *_PASSAGES), ("input",)


class Prompt(NamedTuple):
    messages: Messages
    choices: Choices | None
    """The choices. They are added later, because their labels depend on all the rows' answers."""
    columns: list[str]
    """The names, in lower case, of the columns that the prompt is made of."""

    def with_choices(self, labelling: Labelling) -> tuple[Messages, dict[str, str] | None]:
        """Return the whole prompt, and the choices' texts by their labels if they have any."""
        if not self.choices:
            return self.messages, None
        lines, labelled = shown(self.choices, labelling)
        return _with_paragraph(self.messages, lines), labelled

    def keys(self, whole: Messages, row: Mapping[str, Any]) -> RowKeys:
        """Return a row's hashes. `whole` is its prompt with the choices added."""
        passages = (cell for name, cell in row.items() if lower(name) in _PASSAGES)
        texts = (cell for cell in passages if isinstance(cell, str) and cell not in MISSING)
        return row_keys(asked(whole), asked(self.messages), "\n".join(texts).strip())


def may_join_a_prompt(column: str) -> bool:
    return lower(column) in (*_BEFORE, *_AFTER, "system") or may_hold_choices(lower(column))


def build_prompt(
    row: Mapping[str, Any],
    question: str,
    answer: str,
    *,
    is_in_a_table: bool,
    with_passage: bool,
    choices_column: str | None,
) -> Prompt:
    """Join the columns that belong to a question, or raise ValueError that says what to fix.

    `question` and `answer` are column names.
    """
    question, answer = lower(question), lower(answer)
    cells = {lower(name): value for name, value in row.items()}
    if is_in_a_table:  # a cell such as NA means "missing", unless it is the question
        cells |= {name: None for name in cells if cells[name] in MISSING and name != question}
    messages, columns = _messages(cells, question, answer, with_passage)
    others = {name: value for name, value in cells.items() if name not in (*columns, answer)}
    wanted = choices_column and lower(choices_column)
    choices, listed = choices_in(others, str(cells.get(answer)), wanted)
    if isinstance(choices, str):
        messages, choices = _with_paragraph(messages, choices), None
    return Prompt(messages, choices, [*columns, *listed])


def _messages(
    cells: Mapping[str, Any], question: str, answer: str, with_passage: bool
) -> tuple[Messages, list[str]]:
    if isinstance(cells.get(question), list):
        messages, columns = read_prompt(cells[question]), [question]
    else:
        around = dict.fromkeys([*_BEFORE, question, *_AFTER] if with_passage else [question])
        columns = [name for name in around if name != answer and _is_text(cells.get(name))]
        if question not in (*_BEFORE, *_AFTER) or not columns:
            _text(cells, question)
        paragraphs = dict.fromkeys(_text(cells, name) for name in columns)
        messages = read_prompt("\n\n".join(paragraphs))
    if messages[0]["role"] != "system" and _is_text(cells.get("system")):
        messages.insert(0, {"role": "system", "content": _text(cells, "system")})
        columns.append("system")
    return messages, columns


def _with_paragraph(messages: Messages, text: str) -> Messages:
    *earlier, last = messages
    return [*earlier, last | {"content": f"{last['content']}\n\n{text}"}]


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float) and not is_empty(value)


def _text(cells: Mapping[str, Any], name: str) -> str:
    if not _is_text(value := cells.get(name)):
        raise ValueError(f"its {name} is {value!r:.100}. Fill it in with text")
    if len(text := str(value).strip()) > MOST_CHARACTERS:
        raise ValueError(f"its {name} is over {MOST_CHARACTERS:,} characters. Shorten it")
    return text
