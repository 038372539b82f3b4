"""Finds the choice that an answer to a multiple-choice question names."""

import re
from collections.abc import Mapping
from string import ascii_uppercase

from playtune.grading.texts import bare, pieces

UNKNOWN_CHOICES = dict.fromkeys(ascii_uppercase, "")
"""Placeholder choices, for a question that lists its choices only in its text."""

_LABEL_FIRST = re.compile(r"(?:option |choice )?[(\[]? ?(\w+) ?(?:[)\]]|[.:](?!\d)|- |$)(.*)", re.I)
# "A" or "I" before a word, and a lower-case letter without a bracket, are ordinary English.
_LATER_LABEL = re.compile(r"\b(?![AI] [a-z]{3})[A-J]\b|\b\w\)|(?<=\bor )\w\b")
_WORD_FIRST = re.compile(r"(\w) (.*)")
_DOUBTS = {"or", "and", "not", "maybe", "perhaps", "wrong", "incorrect", "/"}


def is_letter(reference: str) -> bool:
    """Tell whether a reference is a choice label such as `B`, and not a variable such as `x`."""
    return "$" not in reference and bool(re.fullmatch(r"[A-Ja-d]|\([A-Za-z]\)", bare(reference)))


def choice_in(answer: str, choices: Mapping[str, str]) -> str | None:
    """Return the label that the answer names, or None if it names no label or several.

    If the text of one choice is the label of another, the answer is read as the label.
    """
    named = [
        label for label, choice in choices.items() if choice and pieces(choice) == pieces(answer)
    ]
    text = bare(answer).replace("**", "")
    # In `A copper wire`, only the texts of the choices can show that `A` is a label.
    match = _LABEL_FIRST.fullmatch(text) or (any(choices.values()) and _WORD_FIRST.fullmatch(text))
    label = next((label for label in choices if match and pieces(label) == pieces(match[1])), None)
    if match and label and not (named and match[2]):
        return label if _agrees_with(label, match[2].lstrip(".: "), choices) else None
    return named[0] if len(named) == 1 else None


def _agrees_with(label: str, rest: str, choices: Mapping[str, str]) -> bool:
    """Tell whether the text after a label agrees with that label.

    It agrees if it is the text of that choice, or if it raises no doubt and names no other choice.
    """
    if not rest or pieces(rest) == pieces(choices[label]):
        return True
    others = {other.upper(): text for other, text in choices.items() if other != label}
    words = f" {' '.join(pieces(rest))} "
    is_another_text = choices[label] and f" {' '.join(pieces(choices[label]))} " not in words
    return not (
        (is_another_text and not words.startswith((" because ", " since ", " is ")))
        or _DOUBTS & set(pieces(rest)[:2])
        or any(later[0].upper() in others for later in _LATER_LABEL.findall(rest))
        or any(f" {' '.join(pieces(text))} " in words for text in others.values())
    )
