"""Finds the traces that contain a held-out question, from the validation or the final split."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from playtune.data.traces import Trace
from playtune.games.guarded import GuardedGame
from playtune.games.loaded import LoadedGame
from playtune.games.sameness import wording
from playtune.games.types import Split

Words = tuple[str, ...]

_OPERATORS = set("-+*/^\u00d7\u00f7")
_FEWEST_TO_QUOTE = 5  # a shorter question could be part of another by chance
_FEWEST_FOR_A_PATTERN = 16
_TRAINING_MATCHES = 2048


def held_out_questions(game: LoadedGame, counts: dict[Split, int]) -> dict[Words, Split]:
    """Return the split of each held-out question, keyed by the question's words."""
    games = game.members.values()
    return {words: split for member in games for words, split in _held_out(member, counts).items()}


def _held_out(game: GuardedGame, counts: dict[Split, int]) -> dict[Words, Split]:
    """Return one game's held-out questions. A question that training also asks does not count."""
    questions = {
        words: split for split, count in counts.items() for words in _asked(game, split, count)
    }
    for words in _asked(game, "train", _TRAINING_MATCHES) if questions else ():
        questions.pop(words, None)
    # A prefix that all questions share is the game's instruction. A trace may word it differently.
    columns = zip(*questions, strict=False) if len(questions) >= _FEWEST_FOR_A_PATTERN else ()
    shared = len(list(takewhile(lambda words: len(set(words)) == 1, columns)))
    return {
        words[shared:] if len(words) - shared >= _FEWEST_TO_QUOTE else words: split
        for words, split in questions.items()
    }


def leaked_traces(traces: Sequence[Trace], held_out: dict[Words, Split]) -> dict[str, Split]:
    """Return the split that each leaked trace quotes, keyed by the trace's origin.

    A question is found even if its case, spacing or punctuation differ, or if an instruction
    surrounds it.
    """
    by_start = defaultdict(list)
    for words in held_out:
        if len(words) >= _FEWEST_TO_QUOTE:
            by_start[words[:_FEWEST_TO_QUOTE]].append(words)
    leaked = {}
    for trace in traces:
        for words in map(_words, _prompts(trace)):
            quoted = (
                question
                for first in range(len(words))
                for question in by_start.get(words[first : first + _FEWEST_TO_QUOTE], ())
                if words[first : (end := first + len(question))] == question
                and _OPERATORS.isdisjoint(words[end : end + 1])
            )
            if question := words if words in held_out else next(quoted, None):
                leaked[trace.origin] = held_out[question]
    return leaked


def _asked(game: GuardedGame, split: Split, count: int) -> Iterator[Words]:
    return filter(None, (_words(prompt[-1]["content"]) for prompt in game.openings(split, count)))


def _prompts(trace: Trace) -> Iterable[str]:
    """Return a trace's prompts, both whole and line by line, so that short questions are found."""
    if isinstance(trace.content, str):
        texts = [re.sub(r"<\|[^<>|]*\|>", "\n", trace.content)]
    else:
        texts = [message["content"] for message in trace.content if message["role"] == "user"]
    return {part for text in texts for part in (text, *text.splitlines())}


def _words(text: str) -> Words:
    return tuple(word for word in wording(text).split() if word not in ".:;!?")
