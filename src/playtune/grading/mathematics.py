"""Compares mathematical expressions with math-verify, except those that it would misread."""

import re

from playtune.grading.texts import bare, pieces, respelled, unframed
from playtune.grading.verifier import verify

_FUNCTION = re.compile(r"(?<![\\a-z])(sqrt|sin|cos|tan|log|ln|exp|pi)(?![a-z])")
_SPELLINGS = {"**": "^", "√": "\\sqrt ", "π": "\\pi ", "∞": "\\infty ", "$": ""}
_UNIT = re.compile(r"(?<=[^\s,=])\s*\\(?:text|mbox)\s*\{([^{}\d]*)\}(\^\{?[23]\}?)?$")
# Algebra is terms with letters, a power, or numbers in brackets. Words, and codes such as `e2e4`,
# are not algebra.
_ALGEBRA = re.compile(
    r".*(?:\^|[a-z].*[+*=<>]|[+*=<>].*[a-z]|\d[a-z]\b|[a-z] ?[-/] ?\d).*|[(\[].*\d.*,.*[)\]]"
)
_NO_ALGEBRA = re.compile(r"[A-Za-z]{3}|[A-Za-z]\d|:")
# math-verify drops the base of `204_5`, and adds the numbers in `1 2` and in `2(3)`.
_MISREAD = re.compile(r"(?<![\w^])\d+(?:_| +\d| ?\(\d+\))")


def is_mathematics(reference: str) -> bool:
    """Tell whether a reference is LaTeX, or algebra that cannot be a date, a code or a move."""
    latex = _as_latex(bare(reference))
    # `:\` marks a Windows path, whose backslashes are not LaTeX commands.
    has_command = re.search(r"\\[A-Za-z]{2}", latex) and ":\\" not in latex
    is_delimited = reference.startswith("$") and unframed(reference).endswith("$")
    is_algebra = len(latex) < 200 and _ALGEBRA.fullmatch(latex) and not _NO_ALGEBRA.search(latex)
    return bool(has_command or is_delimited or is_algebra)


def are_equivalent(given: str, wanted: str) -> bool:
    """Tell whether two expressions are equal, either as text or by value.

    Units in `\\text{}` are compared only if both expressions have one.
    """
    (given, given_unit), (wanted, wanted_unit) = _without_unit(given), _without_unit(wanted)
    if given_unit and wanted_unit and given_unit != wanted_unit:
        return False
    given_pieces, wanted_pieces = pieces(given, keep_case=True), pieces(wanted, keep_case=True)
    if given_pieces == wanted_pieces:
        return True
    # math-verify treats `R` and `r` as equal, and merges two guesses at a list into one set.
    letters = {piece for piece in given_pieces + wanted_pieces if piece.isalpha()}
    mixes_cases = len(letters) > len({letter.lower() for letter in letters})
    is_hedged = "or" in given_pieces and given.count(",") > wanted.count(",")
    if mixes_cases or is_hedged or _MISREAD.search(given) or _MISREAD.search(wanted):
        return False
    return verify(given, wanted)


def _as_latex(text: str) -> str:
    text = unframed(" ".join(respelled(text).split()))
    for spelling, latex in _SPELLINGS.items():
        text = text.replace(spelling, latex)
    return re.sub(r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}", _FUNCTION.sub(r"\\\1", text))


def _without_unit(text: str) -> tuple[str, list[str]]:
    unit = _UNIT.search(latex := _as_latex(text))
    return (latex[: unit.start()], pieces(unit[0])) if unit else (latex, [])
