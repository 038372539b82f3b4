"""Reads a row's multiple-choice options, and labels them in the style that the answers use."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from playtune.grading import final_text
from playtune.rows.cells import is_empty, literal, plain

NO_CHOICES = "none"
_LISTS = ("choices", "options", "endings")
_STEMS = ("option_", "option ", "option", "choice_", "choice ", "choice", "op")
_OR_NONE = f"If these are not choices, set game.choices_column={NO_CHOICES}"


class Choices(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """The labels that the row itself gives, if any."""


Labelling = Callable[[Choices], Sequence[str]]
_LABELLINGS: dict[str, Labelling] = {
    "by the row's labels": lambda choices: choices.labels,
    "by letter": lambda choices: ascii_uppercase[: len(choices.texts)],
    "by text": lambda choices: choices.texts,
    "by a number from 0": lambda choices: [str(n) for n in range(len(choices.texts))],
    "by a number from 1": lambda choices: [str(n + 1) for n in range(len(choices.texts))],
}


def may_hold_choices(name: str) -> bool:
    return name in _LISTS or name[:-1] in (*_STEMS, "")


def choices_in(
    row: Mapping[str, Any], answer: str, wanted: str | None
) -> tuple[Choices | str | None, list[str]]:
    """Return a row's choices, and their columns. The row's names must be in lower case.

    If the choices are a single text instead of a list, that text is returned.
    """
    if wanted and wanted != NO_CHOICES and wanted not in row:
        raise ValueError(f"it has no {wanted}. Add it, or correct game.choices_column")
    for name in [wanted] if wanted else _LISTS:
        if not is_empty(row.get(name)) and (choices := _listed(name, row[name])) is not None:
            return choices or None, [name]
    # Columns called a, b and c may be operands, so they count only if the answer is a letter.
    stems = () if wanted else (*_STEMS, *[""] * bool(re.fullmatch(r"\(?[a-z]\)?", plain(answer))))
    for stem in stems:
        for ends in (ascii_lowercase, "123456789"):
            names = list(takewhile(row.__contains__, (stem + end for end in ends)))
            texts = [row[name] for name in names if not is_empty(row[name])]
            if any(is_empty(row[name]) for name in names[: len(texts)]):
                raise ValueError("one of its choices is empty, but a later one is not. Fill it in")
            if len(texts) > 1:
                return _listed(names[0], texts), names
    return None, []


def _listed(name: str, value: Any) -> Choices | str | None:
    value = literal(value.strip()) if isinstance(value, str) else value
    labels: Sequence[Any]
    match value:
        case str() | []:
            return value or ""
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            pass
        case [{"text": _, "label": _}, *_] if all(isinstance(item, dict) for item in value):
            texts, labels = ([item.get(key) for item in value] for key in ("text", "label"))
        case dict() if all(len(str(label)) <= 2 for label in value):
            labels = [label for label, text in value.items() if not is_empty(text)]
            texts = [value[label] for label in labels]
        case list(texts):
            labels = ()
        case _:
            return None
    if len(texts) < 2 or any(
        is_empty(text) or not isinstance(text, str | int | float) for text in texts
    ):
        raise ValueError(f"its {name} are {value!r:.100}. List at least two texts. {_OR_NONE}")
    texts = [str(text).strip() for text in texts]
    pairs = zip(ascii_uppercase, texts, strict=False)
    lettered = [
        re.fullmatch(rf"\(?{letter} ?[.):] *(.+)", text, re.I | re.S) for letter, text in pairs
    ]
    if all(lettered) and len(lettered) == len(texts):
        texts = [match[1] for match in lettered if match]
    return Choices(tuple(texts), tuple(map(str, labels)))


def labelling_of(rows: Sequence[tuple[str, Choices, str]]) -> Labelling:
    """Return the labelling that fits all answers. Each row is an origin, choices and an answer."""

    def chosen(labelling: Labelling, choices: Choices, answer: str) -> int | None:
        labels = [plain(label) for label in labelling(choices)]
        wanted = plain(final_text(answer))
        forms = (wanted, wanted.strip("()"), wanted.removesuffix(".0"))
        return next((labels.index(form) for form in forms if form in labels), None)

    picks = {
        name: [chosen(labelling, choices, answer) for _, choices, answer in rows]
        for name, labelling in _LABELLINGS.items()
    }
    if not rows:
        return _LABELLINGS["by letter"]
    best = min(picks, key=lambda name: picks[name].count(None))
    if None in picks[best]:
        origin, _, answer = rows[picks[best].index(None)]
        raise ValueError(
            f"{origin}: the answer {answer!r:.100} is none of its choices. Give every row's answer "
            f"in the same way: by letter, by number or by its text. {_OR_NONE}"
        )
    for name, picked in picks.items():
        if (
            None not in picked
            and picked != picks[best]
            and not all(choices.labels for _, choices, _ in rows)
        ):
            raise ValueError(
                f"{rows[0][0]}: the answers may name their choices {best} or {name}. Write "
                "them as letters, or as numbers where the choices are letters"
            )
    return _LABELLINGS[best]


def shown(choices: Choices, labelling: Labelling) -> tuple[str, dict[str, str] | None]:
    """Return the lines for the prompt, and the texts by their labels if they have any."""
    if (labels := labelling(choices)) is choices.texts:
        return "\n".join(["Answer with one of these:", *(f"- {text}" for text in labels)]), None
    labelled = dict(zip(labels, choices.texts, strict=False))
    lines = (f"{label}. {text}" for label, text in labelled.items())
    kind = "number" if labels[0].isdigit() else "letter" if len(labels[0]) == 1 else "label"
    return "\n".join([f"Answer with the {kind} of one of these:", *lines]), labelled
