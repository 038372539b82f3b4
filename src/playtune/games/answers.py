"""Compares an episode of a dataset with the reference answer in its row."""

import re
from contextlib import suppress

from playtune.games.types import Episode
from playtune.grading import grade, read_reference, reference_text
from playtune.rows.cells import plain
from playtune.rows.columns import answer_in

_FORMS = {
    "yes or no": r"yes|no|maybe|unknown",
    "true or false": r"true|false",
    "letter": r"\(?[a-z]\)?",
    "number": r"[-+]?[\d.,/]+",
}


def form_of(answer: str) -> str:
    """Return the name of an answer's form, such as "letter" or "number", or "" for other text."""
    return next((name for name, form in _FORMS.items() if re.fullmatch(form, plain(answer))), "")


def written_answer(episode: Episode) -> str:
    """Return the reference answer of an episode's row as text, or "" if there is none."""
    with suppress(ValueError):
        return reference_text(answer_in(episode.columns) or "")
    return ""


def is_right(episode: Episode) -> bool | None:
    """Tell whether the episode's answer is correct, or return None if the row has no reference.

    Raise ValueError if the reference cannot be read.
    """
    if (answer := episode.facts.get("reference", answer_in(episode.columns))) is None:
        return None
    reference = read_reference(answer, choices=episode.facts.get("choices"))
    return episode.valid and grade(episode.move, reference).is_right
