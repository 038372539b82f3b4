"""Multiple choice: a row's options, labelled in the way that the file's answers name them."""

import ast
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from .answers import final_text, plain

_LISTS = ("choices", "options", "endings")
_IN_COLUMNS = ("{}", "option_{}", "option {}", "choice_{}", "choice {}", "op{}")


class Choices(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """The row's own, if it has any."""


Labelling = Callable[[Choices], Sequence[str]]
_LABELLINGS: dict[str, Labelling] = {
    "by the row's labels": lambda own: own.labels,
    "by letter": lambda own: ascii_uppercase[: len(own.texts)],
    "by text": lambda own: own.texts,
    "by a number from 0": lambda own: [str(n) for n in range(len(own.texts))],
    "by a number from 1": lambda own: [str(n + 1) for n in range(len(own.texts))],
}


def choices_in(row: Mapping[str, Any]) -> tuple[Choices | None, list[str]]:
    """And the columns that hold them. The names are in lower case."""
    if name := next((each for each in _LISTS if row.get(each)), None):
        return _listed(name, row[name]), [name]
    for pattern in _IN_COLUMNS:
        names = [pattern.format(letter) for letter in ascii_uppercase.lower()]
        count = next((n for n, each in enumerate(names) if row.get(each) in (None, "")), len(names))
        # Two columns called a and b are as often a sum's operands.
        if count > 1 + (pattern == "{}"):
            return _listed(names[0], [row[each] for each in names[:count]]), names[:count]
    return None, []


def _listed(name: str, value: Any) -> Choices:
    if isinstance(value, str):  # as a table saves a list
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(value.strip())
    labels: Sequence[Any]
    match value:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            pass
        case [{"text": _, "label": _}, *_] if all(isinstance(each, dict) for each in value):
            texts, labels = ([each.get(key) for each in value] for key in ("text", "label"))
        case dict():
            labels = [label for label, text in value.items() if text is not None]
            texts = [value[label] for label in labels]
        case _:
            texts, labels = value, ()
    if not isinstance(texts, list) or not all(isinstance(e, str | int | float) for e in texts):
        raise ValueError(f'its {name} are {value!r:.100}. Write a list, such as ["oak", "elm"]')
    return Choices(tuple(str(each).strip() for each in texts), tuple(map(str, labels)))


def labelling_of(rows: Sequence[tuple[str, Choices, str]]) -> Labelling:
    """The one that all the answers fit. A row is an origin, its choices and its answer."""

    def chosen(labelling: Labelling, choices: Choices, answer: str) -> int | None:
        labels = [plain(each) for each in labelling(choices)]
        wanted = plain(final_text(answer))
        return next((labels.index(e) for e in (wanted, wanted.strip("()")) if e in labels), None)

    picks = {
        name: [chosen(labelling, choices, answer) for _, choices, answer in rows]
        for name, labelling in _LABELLINGS.items()
    }
    best = min(picks, key=lambda name: picks[name].count(None))
    if None in picks[best]:
        origin, _, answer = rows[picks[best].index(None)]
        raise ValueError(
            f"{origin}: the answer {answer!r:.100} is none of its choices. Name one in every row "
            "alike: by letter, by number or by its text"
        )
    for name, own in picks.items():
        if None not in own and own != picks[best] and not all(e.labels for _, e, _ in rows):
            raise ValueError(
                f"{rows[0][0]}: the answers may name their choices {best} or {name}. Write "
                "them as letters"
            )
    return _LABELLINGS[best]


def shown(choices: Choices, labelling: Labelling) -> str:
    if (labels := labelling(choices)) is choices.texts:
        return "\n".join(["Answer with one of these:", *(f"- {each}" for each in labels)])
    lines = (f"{label}. {text}" for label, text in zip(labels, choices.texts, strict=False))
    kind = "number" if labels[0].isdigit() else "letter" if len(labels[0]) == 1 else "label"
    return "\n".join([f"Answer with the {kind} of one of these:", *lines])
