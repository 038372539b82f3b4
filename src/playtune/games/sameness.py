"""Decides whether two games are duplicates. The splits, the units and `seen` all rely on it."""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from playtune.games.types import Messages

_WORD = re.compile(r"\d+(?:[.,:]\d+)+|\w+|[^\w\s,\"'\u2018-\u201f\u3001\u00a1\u00bf]")
# A mark next to a word is punctuation. A mark among single characters may be a cell of a board.
# Each branch begins with a plain character and only then looks back, which is five times faster.
_PUNCTUATION = re.compile(
    r" (?:[.:;!?\u3002](?<=\w\w..)(?= )|-(?<=[^\W\d]{2}..)(?= [^\W\d]{2}))|[.:;!?\u3002] (?=\w\w)"
)
# A board is a run of single characters, or three or more lines of one length.
_CELLS = re.compile(r"(?<!\S)[^\s+=*/^-](?:\s[^\s+=*/^-](?!\S)){7,}")
_LOST = re.compile(r"[^\sa-z\d]")
_LABEL = re.compile(r"\(?\w[.):] ")
_SHORTEST_PASSAGE = 200  # characters, for a line of a prompt
_FEW_PROMPTS, _MOST_PROMPTS = 10, 100
_FEWEST_PASSAGES, _FEWEST_TOPICS = 5, 20


@lru_cache(maxsize=1)  # a row's prompt is often its passage too
def wording(text: str) -> str:
    """Return a text's words, numbers and symbols, without its case, spacing and punctuation."""
    words = " ".join(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
    return _PUNCTUATION.sub("", words.rstrip(" .:;!?\u3002")) or text.strip()


def asked(messages: Messages) -> str:
    """Return a prompt without its system message."""
    texts = [message["content"] for message in messages if message["role"] != "system"]
    return "\n".join(texts or [messages[-1]["content"]])


def key_of(text: str) -> int:
    """Hash a text's wording, and any board in it exactly as it is drawn."""
    return hash_of("\n".join([wording(text), *_boards(text)]))


def _boards(text: str) -> Iterator[str]:
    yield from filter(_LOST.search, _CELLS.findall(text))
    for length, run in itertools.groupby(text.split("\n") if "\n" in text else (), key=len):
        lines = list(run)
        if min(length, len(lines)) >= 3 and not all(map(_LABEL.match, lines)):
            yield from lines


def hash_of(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


class RowKeys(NamedTuple):
    """The hashes that identify a row's duplicates, which count as the same game."""

    prompt: int
    topic: int
    """The hash of the row's passage, or else of its question without the choices."""
    has_passage: bool
    """Whether a column holds the passage. If none does, a long line counts as the passage."""


def row_keys(prompt: str, question: str, passage: str) -> RowKeys:
    whole = key_of(prompt)
    if passage:
        return RowKeys(whole, key_of(passage), True)
    if len(longest := max(question.split("\n"), key=len)) >= _SHORTEST_PASSAGE:
        # Only the passage's start is hashed, since the question may follow on the same line.
        return RowKeys(whole, hash_of(wording(longest)[: _SHORTEST_PASSAGE - 40]), False)
    return RowKeys(whole, whole if question == prompt else key_of(question), False)


def games_of(rows: Sequence[Sequence[int]] | Any) -> Any:
    """Return a hash for each row's `RowKeys`. Rows that are the same game get the same hash.

    Rows are the same game if they share their wording or their topic. A topic that many rows share
    is an instruction, such as "Which is true?", so it does not group them.
    """
    import numpy as np

    prompts, topics, has_passage = np.asarray(rows, dtype=np.uint64).reshape(-1, 3).T
    _, firsts, prompt_of = np.unique(prompts, return_index=True, return_inverse=True)
    _, topic_of, sizes = np.unique(topics[firsts], return_inverse=True, return_counts=True)
    most_for_a_topic = min(max(len(firsts) // _FEWEST_TOPICS, _FEW_PROMPTS), _MOST_PROMPTS)
    most = np.where(has_passage[firsts], len(firsts) // _FEWEST_PASSAGES, most_for_a_topic)
    is_shared = sizes[topic_of] <= np.minimum(most, len(firsts) // _FEWEST_PASSAGES)
    return np.where(is_shared, topics[firsts], prompts[firsts])[prompt_of]


def lowest_by_game(games: Any, keys: Any) -> Any:
    """Give each row the lowest key among the rows of its game.

    This key decides the split. A row without duplicates keeps its key when rows are added.
    """
    import numpy as np

    distinct, game_of = np.unique(games, return_inverse=True)
    lowest = np.full(len(distinct), np.iinfo(np.uint64).max, dtype=np.uint64)
    np.minimum.at(lowest, game_of, np.asarray(keys, dtype=np.uint64))
    return lowest[game_of]
