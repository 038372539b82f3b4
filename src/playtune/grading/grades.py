"""Grades a model's text against a reference. The reference's kind selects the comparison."""

from typing import NamedTuple

from playtune.grading.answers import conclusion, final_text, stated_answer
from playtune.grading.choices import choice_in
from playtune.grading.mathematics import are_equivalent
from playtune.grading.numbers import are_same_number, last_number, only_number
from playtune.grading.reference import Reference
from playtune.grading.texts import pieces

# `Grade.given` is cut to this many characters. A longer mathematical answer is wrong, unless the
# reference is long too.
_LONGEST = 200


class Grade(NamedTuple):
    given: str | None
    """The final answer as it was read, or None if the text has none."""
    is_right: bool


def grade(answer: str, reference: Reference) -> Grade:
    """Compare the final answer in a model's text with the reference, and with its aliases."""
    grades = (_grade(answer, accepted) for accepted in (reference, *reference.aliases))
    given, is_right = max(grades, key=lambda result: (result.is_right, result.given is not None))
    return Grade(given and given[:_LONGEST], is_right)


def _grade(answer: str, reference: Reference) -> Grade:
    if reference.kind == "number":
        return _grade_number(answer, reference.text)
    if not (given := final_text(answer)):
        return Grade(None, False)
    if reference.kind == "choice":
        label = choice_in(given, reference.choices)
        return Grade(label or given, label == reference.text)
    if reference.kind == "math":
        is_short = len(given) <= max(_LONGEST, 2 * len(reference.text))
        return Grade(given, is_short and are_equivalent(given, reference.text))
    return Grade(given, pieces(given.rstrip("!")) == pieces(reference.text.rstrip("!")))


def _grade_number(answer: str, reference: str) -> Grade:
    stated = stated_answer(answer, is_number=True)
    given = only_number(stated) if stated else last_number(conclusion(answer))
    if given and (wanted := only_number(reference)):
        return Grade(str(given.value), are_same_number(given, wanted))
    # An expression such as 4\pi, or a sum copied from the question, counts as a wrong answer and
    # not as a missing one.
    return Grade(stated if stated and set(stated) & set("\\^+*") else None, False)
