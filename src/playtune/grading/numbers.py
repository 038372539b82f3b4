"""Reads one number, with its unit, from a final answer or from the end of a text."""

import re
from fractions import Fraction
from itertools import takewhile
from typing import NamedTuple

from playtune.grading.answers import has_digit
from playtune.grading.texts import bare, pieces

_SCALES = {"hundred": 10**2, "thousand": 10**3, "k": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "bn": 10**9}
_SPELLINGS = (
    (r"</?answer>|^\+(?=\d)", ""),
    (r"([$€£¥₹]) ?-", r"-\1"),
    (r"(?<=\d)M\b", " million"),
    (r"\bmph\b", "mi/h"),
    (r"\b(?:kph|kmh)\b", "km/h"),
    (r"\b(?:[Nn]egative|[Mm]inus) (?=\d)", "-"),
    (r"\\approx|≈|[-=>]>", "="),
    (r"\\frac ?(?:\{([-\d., ]+)\}|(\d)) ?(?:\{([-\d., ]+)\}|(\d))", r" \1\2/\3\4"),
    (r"(?<=[a-z]) ?\^\{?2\}?(?!\d)", " square"),
    (r"(?<=[a-z]) ?\^\{?3\}?(?!\d)", " cubic"),
)
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"(?P<minus>- {{0,2}})?(?:(?P<currency>[$€£¥₹]) ?)?"
    rf"(?:(?P<whole>\d+) +(?=\d+/))?(?P<top>{_DECIMAL})"
    rf"(?: ?/ ?(?P<bottom>-?{_DECIMAL}))?"
    r"(?:(?:[eE]| ?(?:[x*\u00d7]|\\times|\\cdot) ?10\^\{?)(?P<power>[-+]?\d{1,3})(?!\d)\}?)?"
    rf"(?: ?(?P<scale>(?i:{'|'.join(_SCALES)}))s?\b(?<! K))?"  # "300 K" is in kelvin.
)
# A number next to one of these is part of an expression, a bound, or one of several guesses.
_JOINED_BEFORE = re.compile(
    r"(?:[A-Za-z]\(?|\d[,.:])$|(?:[\d^_+/<>≤≥≠±√÷\u00d7]|[<>!]=|\\[a-z]+|n't|(?<!\S)[b-z]"
    r"|\b(?i:or|than|least|most|over|under|maybe|(?:can)?not(?: be)?|between \S+ and"
    r"|sqrt|log|ln|sin|cos|tan))[ ({*$]*$"
)
_JOINED_AFTER = {*"^_+<>±√π÷\u00d7", "or", "pi", "squared", "cubed", "factorial"}
# After a number, these words change its value or retract it.
_VALUE_WORDS = {
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("half", "halve", "third", "quarter", "fourth", "fifth", "tenth", "hundredth", "thousandth"),
    *("dozen", "lakh", "crore", "wrong", "incorrect"),
}
# Each group lists the spellings of one unit, in the singular.
_UNIT_GROUPS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, "
    "inch inche, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, oz ounce, "
    "lb pound £, ml milliliter millilitre, l liter litre, ms millisecond, s sec second, "
    "min minute, h hr hour, day, week, month, year, ° degree, c celsius, f fahrenheit, k kelvin, "
    "v volt, n newton, w watt, $ dollar usd, € euro eur, ¥ yen, ₹ rupee, cent, % percent, "
    "sq square squared, cubic cubed"
)
_UNITS = {word: group.split()[0] for group in _UNIT_GROUPS.split(", ") for word in group.split()}
_AFTER_UNIT = {*".,;:!?", "of", "in", "on", "for", "to", "at", "and", "is", "are", "each", "left"}
# These words follow a number in a time, a range or an ordinal, and are not units.
_NO_UNITS = {"am", "pm", "bc", "and", "to", "nd", "rd", "st", "th"}
_LONGEST = 1000  # This many characters are well within Python's limit for parsing integers.


class Quantity(NamedTuple):
    value: Fraction
    unit: frozenset[str]
    """The words that say what the number measures or counts."""
    words: frozenset[str]
    """All words that follow the number in its clause, in the singular."""


def only_number(text: str) -> Quantity | None:
    """Return the number that is the whole answer, or the result of the answer's only equation."""
    text = _respelled(text)
    steps, _, result = text.rpartition("=")
    is_list = ", " in steps or "and" in steps.split() or "or" in text.split()
    is_alone = len(_NUMBER.findall(result)) == 1 and "\\" not in _NUMBER.sub("", result)
    return last_number(text) if is_alone and not is_list and text[-1] != "!" else None


def last_number(text: str) -> Quantity | None:
    """Return the last number in a text, or None if it is part of an expression, bound or guess."""
    line = _respelled(next(filter(has_digit, reversed(text.splitlines())), ""))
    if not (numbers := list(_NUMBER.finditer(line))) or len((match := numbers[-1])[0]) > _LONGEST:
        return None
    before, after = line[: match.start()][-30:], line[match.end() :][:100]
    if _JOINED_BEFORE.search(before) or _is_continued(after):
        return None
    whole, top, bottom = (
        Fraction((match[part] or default).replace(",", "").replace(" ", ""))
        for part, default in (("whole", "0"), ("top", "0"), ("bottom", "1"))
    )
    if not bottom:
        return None
    scale = _SCALES.get(str(match["scale"]).lower(), 1) * Fraction(10) ** int(match["power"] or 0)
    value = (whole + top / bottom) * scale
    unit = _unit(f"{match['currency'] or ''} {after}")
    clause = takewhile(lambda word: word not in ".,;:!?", pieces(after))
    words = frozenset(word.removesuffix("s") for word in clause)
    return Quantity(-value if match["minus"] else value, unit, words)


def is_number(reference: str, *, is_expected: bool) -> bool:
    """Tell whether a reference is one plain number, with at most a unit after it.

    A code, a time or a name, such as `007`, `5 pm` or `50 Cent`, counts as a number only if
    `is_expected` is true.
    """
    text = _respelled(reference).strip()
    if not (match := _NUMBER.match(text)) or match["scale"] or not only_number(reference):
        return False
    after = text[match.end() :]
    words = pieces(after, keep_case=True)
    is_variable = len(words) == 1 and after.isalpha() and len(after) == 1
    if is_variable or not all(word.isalpha() or word in "%°/()$€£¥₹" for word in words):
        return False
    is_code = text[0] == "0" and text[1:2].isdigit()
    is_name = words and not words[0].islower() and words[0].lower() not in {*_UNITS, "("}
    return is_expected or not (is_code or is_name or _NO_UNITS & set(words) or len(words) > 6)


def are_same_number(given: Quantity, wanted: Quantity) -> bool:
    """Tell whether two numbers are equal, allowing only for the rounding of a fraction to a float.

    Units are compared only if both numbers have one.
    """
    if given.unit and wanted.unit:
        is_within = given.unit <= wanted.unit or wanted.unit <= given.unit
        if not is_within or (given.unit ^ wanted.unit) & _UNITS.keys():
            return False
    if _VALUE_WORDS & (given.words - wanted.words):
        return False
    rounding = abs(wanted.value) / 10**15 if wanted.value.denominator > 1 else 0
    return abs(given.value - wanted.value) <= rounding


def _respelled(text: str) -> str:
    text = bare(text)
    for pattern, spelling in _SPELLINGS:
        text = re.sub(pattern, spelling, text)
    return text


def _is_continued(after: str) -> bool:
    """Tell whether a sign, a variable or a second guess follows a number."""
    first = next((piece for piece in pieces(after) if piece not in "(){}*-/"), " ")
    is_variable = first in "bdenpqrtuxyz" and len(first) == 1 and "p.m" not in after.lower()
    is_glued = after[:1].isalpha() and len(first) == 1 and first.isascii() and first not in _UNITS
    return first in _JOINED_AFTER or first.startswith("\\") or is_variable or is_glued


def _unit(after: str) -> frozenset[str]:
    words = takewhile(lambda word: word.lower() not in _AFTER_UNIT, pieces(after, keep_case=True))
    return frozenset(_unit_name(word) for word in words if word not in (*"(){}*-/", "per"))


def _unit_name(word: str) -> str:
    """Return the standard name of a unit. Letter case matters in a symbol such as mW."""
    singular = word.lower().removesuffix("s")
    is_symbol = len(word) == 2 and not word.islower()
    return _UNITS.get(word.lower()) or _UNITS.get(singular) or (word if is_symbol else singular)
