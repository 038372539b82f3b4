"""Reads a row's answer as a reference: a choice, a number, a mathematical expression or a text."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date, time
from decimal import Decimal
from numbers import Real
from typing import Literal

from playtune.grading.answers import conclusion, final_text, has_digit, marked_answer, stated_answer
from playtune.grading.choices import UNKNOWN_CHOICES, choice_in, is_letter
from playtune.grading.mathematics import is_mathematics
from playtune.grading.numbers import is_number
from playtune.grading.texts import bare

Kind = Literal["choice", "number", "math", "text"]

_ALIASES = ("value", "aliases", "text")  # TriviaQA and SQuAD list their answers under these keys.
_MARK_IT = "Put the final answer after ####, in \\boxed{} or in <answer> tags"
_SHORTEST_SENTENCE = 4  # An answer with fewer words is not treated as a sentence.


@dataclass(frozen=True)
class Reference:
    """A correct answer, and its kind, which selects how a model's answers are compared with it."""

    kind: Kind
    text: str
    """The final answer. For a choice it is the label."""
    choices: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    aliases: tuple["Reference", ...] = ()
    """Other answers that are also correct."""


def read_reference(
    value: object,
    *,
    kind: Literal["number", "text", "math"] | None = None,
    choices: Mapping[str, str] | None = None,
) -> Reference:
    """Return the final answer in `value` as a reference.

    `choices` maps the labels of a question's choices to their texts. With `choices`, the reference
    is a choice. Otherwise its kind is `kind`, or is inferred from the answer's form. Raise
    ValueError, with the cause and the fix, if no final answer can be found.
    """
    first, *others = (
        _choice(text, choices) if choices else _of_kind(text, kind) for text in _texts(value)
    )
    return replace(first, aliases=tuple(others))


def reference_text(value: object) -> str:
    """Return an answer of any type as text. If it has several aliases, return the first."""
    return _texts(value)[0]


def _texts(value: object) -> list[str]:
    """Return the value as text, followed by its aliases."""
    match value := _plain(value):
        case str() if value.strip():
            return [value]
        case float() if value.is_integer() and abs(value) < 2**53:
            return [str(int(value))]
        # NaN and infinity have no digit, so they are refused.
        case Real() | Decimal() if isinstance(value, bool) or has_digit(str(value)):
            return [str(value)]
        case date() | time():
            return [str(value).removesuffix(" 00:00:00")]
        case [*_, {"role": _, "content": content}]:
            return _texts(content)
        case [first, *others] if all(other == first for other in others):
            return _texts(first)
        case [_, *_]:
            raise ValueError(
                f"the answer {value!r:.100} is a list of several values. If all are needed, "
                'join them into one string. If any one is correct, write {"aliases": [...]}'
            )
        case Mapping():
            fields = (_plain(value[name]) for name in _ALIASES if value.get(name) is not None)
            lists = (entry if isinstance(entry, list) else [entry] for entry in fields)
            if texts := [text for aliases in lists for alias in aliases for text in _texts(alias)]:
                return list(dict.fromkeys(texts))
    raise ValueError(f"the answer is {value!r:.100}. Replace it with text, a number or a date")


def _plain(value: object) -> object:
    """Convert a NumPy array or scalar to a Python list or scalar."""
    return value.tolist() if hasattr(value, "tolist") else value


def _choice(written: str, choices: Mapping[str, str]) -> Reference:
    choices = {str(label): str(text) for label, text in choices.items()}
    text = final_text(written)
    if label := choice_in(written, choices) or choice_in(text.removesuffix(".0"), choices):
        return Reference("choice", label, choices)
    raise ValueError(
        f"the answer {text!r:.100} is not one of its choices, {', '.join(choices):.100}. "
        "Write the label of the correct choice"
    )


def _of_kind(written: str, kind: str | None) -> Reference:
    text, is_solution = final_text(written), "\n" in conclusion(written)
    if not text or (is_solution and not stated_answer(written)):
        raise ValueError(f"no final answer is marked in {written[-100:]!r}. {_MARK_IT}")
    if kind in (None, "number") and is_number(text, is_expected=kind == "number"):
        return Reference("number", text)
    if kind == "number":
        raise ValueError(
            f"the answer {text!r:.100} is not one plain number. Put the number after ####"
        )
    if kind != "math" and is_letter(text):
        return Reference("choice", bare(text).strip("()").upper(), UNKNOWN_CHOICES)
    is_words = len(bare(text)) > 2 and bare(text).replace(" ", "").isalpha()
    if (kind == "math" and not is_words) or (kind is None and is_mathematics(text)):
        return Reference("math", text)
    is_sentence = len(text.split()) >= _SHORTEST_SENTENCE and (is_solution or text.endswith("."))
    if kind is None and is_sentence and has_digit(text) and not marked_answer(written):
        raise ValueError(f"the answer {text!r:.100} is a sentence with a number in it. {_MARK_IT}")
    return Reference("text", text)
