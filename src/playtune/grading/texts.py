"""Normalises the spelling of an answer, and splits it into the pieces that are compared."""

import re
import unicodedata

_STYLED = re.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_SPELLINGS = (
    # NFKC normalisation would merge a fraction or a superscript into the digits before it.
    (r"[¼-¾⅐-⅞]", r" \g<0>"),
    (r"[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}"),
    (r"[\u2010-\u2014\u2212⁻]", "-"),
    (r"[\u2018\u2019]", "'"),
    (r"(?<!\\)\$\$?((?:\\.|[^$\\])+)\$\$?(?!\d)", r"\1"),
    (r"(?<!\\)\\[()\[\]!]|\\(?:left|right|displaystyle)\b|\\(?=[%$])", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad\b", " "),
    (r"\\[dt]frac", r"\\frac"),
    (r"\^\{?\\circ\}?", "°"),
    (r"\{,\}", ","),
)
_FRAME = " \t\r\n*`\"'“”"
_PIECE = re.compile(r"\\[A-Za-z]+|\d+|[^\W\d_]+|\S")


def respelled(text: str) -> str:
    """Remove LaTeX's delimiters and spacing from the text, and normalise its signs."""
    for pattern, spelling in _SPELLINGS:
        text = re.sub(pattern, spelling, text)
    return unicodedata.normalize("NFKC", text).replace("\u2044", "/")


def unframed(text: str) -> str:
    """Remove the quotes or bold markers around the text, and a final full stop."""
    return text.rstrip(_FRAME + ".。").lstrip(_FRAME) or text.strip()


def bare(text: str) -> str:
    """Apply `respelled` and `unframed` to the text, and remove commands such as `\\text{}`."""
    return unframed(" ".join(respelled(_STYLED.sub(r" \1 ", text)).split()))


def pieces(text: str, *, keep_case: bool = False) -> list[str]:
    """Split the normalised text into words, runs of digits, LaTeX commands and single signs."""
    return _PIECE.findall(bare(text) if keep_case else bare(text).casefold())
