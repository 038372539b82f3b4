"""Finds the final answer in a text, and compares it with the reference."""

import logging
import re
import unicodedata
from fractions import Fraction
from typing import Literal

Check = Literal["number", "text", "expression"]

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
# A minus after a digit or a letter is a subtraction or a hyphen.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])-\s?)?[$\u20ac\u00a3]?(?P<late_sign>(?<=[$\u20ac\u00a3])-)?"
    rf"(?P<value>(?:{_DIGITS})(?:[eE][+-]?[0-9]{{1,3}}(?![0-9]))?)(?:/(?P<below>[0-9]+))?"
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LONGEST = 200


def marked_answer(text: str) -> str | None:
    """What follows the last `####` on its line, or else is in the last `\\boxed{}`."""
    _, marker, rest = text.rpartition("####")
    if marker and rest.strip():
        return rest.strip().partition("\n")[0]
    return next(reversed(_BOXED.findall(text)), None)


def numbers_in(text: str) -> list[Fraction | None]:
    """None for one that has no value, such as 1/0."""
    return [_value(found) for found in _NUMBER.finditer(_spelled_plainly(text))]


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _LONGEST or not int(found["below"] or 1):
        return None
    value = Fraction(found["value"].replace(",", "")) / int(found["below"] or 1)
    return -value if found["sign"] or found["late_sign"] else value


def final_number(text: str) -> Fraction | None:
    """The marked answer's, if it has just one, so that a list of guesses earns nothing."""
    if (marked := marked_answer(text)) is None:
        return next(reversed(numbers_in(text)), None)
    numbers = numbers_in(marked)
    return numbers[0] if len(numbers) == 1 else None


def is_one_number(text: str) -> bool:
    """For a reference, which must not be `#DIV/0!`, `(42)`, `42-` or `3 million`."""
    rest = _NUMBER.sub("#", _spelled_plainly(text)).strip()
    is_scaled = re.search(r"\b(hundred|thousand|[mb]illion|[kmb]n?)s?\b", rest, re.I)
    is_alone = re.fullmatch(r"#\s?[%$\u20ac\u00a3]?(\s[^\W\d]+)*\.?", rest)
    return bool(is_alone) and not is_scaled and final_number(text) is not None


def _spelled_plainly(text: str) -> str:
    text = text.replace("\u2212", "-").replace("{,}", ",")
    return re.sub(r"\\d?frac\{([0-9]+)\}\{([0-9]+)\}", r"\1/\2", text)


def final_text(text: str) -> str:
    return marked_answer(text) or text.strip().rpartition("\n")[2]


def plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).strip(" .*\"'")


def judge(answer: str, reference: str, check: Check) -> tuple[str | None, bool]:
    """The answer as it was read, or None if it has none; and whether it is right."""
    if check == "number":
        number = final_number(answer)
        return None if number is None else str(number), number == final_number(reference)
    if not (given := final_text(answer)[:_LONGEST]):
        return None, False
    if check == "text":
        return given, plain(final_text(answer)) == plain(final_text(reference))
    return given, _are_equivalent(given, final_text(reference))


def _are_equivalent(given: str, wanted: str) -> bool:
    try:
        from math_verify import parse, verify
    except ImportError:
        raise ImportError('expressions need an extra: pip install ".[math]"') from None
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # Its own time limits turn an answer such as 9^{9^{9}} into a wrong one.
    return bool(verify(*(parse(f"${each.strip('$ ')}$") for each in (wanted, given))))
