"""Remembers what a model was shown in training, to tell which final games are new to it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from playtune.data.traces import Trace
from playtune.games.types import Episode, Messages
from playtune.storage.directory import RunDirectory
from playtune.utils.files import read_lines


class Seen:
    """A run that began without seen.jsonl knows nothing, and never starts one."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._digests = directory, _stored(directory.path)

    def begin(self, trained_in: Path | None, trains: bool) -> None:
        """With all that the weights met in the run that they come from."""
        inherited = _stored(trained_in) if trained_in else None
        if inherited is not None or (trains and not trained_in):
            self._digests = inherited or set()
            self._directory.add_seen(sorted(self._digests))

    def add(self, observations: Iterable[Messages]) -> None:
        if self._digests is not None and (new := set(map(_digest, observations)) - self._digests):
            self._digests |= new
            self._directory.add_seen(sorted(new))

    def share_of(self, episodes: Sequence[Episode]) -> float | None:
        """Of those in which the model was shown nothing new."""
        if (known := self._digests) is None:
            return None

        def is_known(messages: Messages) -> bool:
            return _digest(messages) in known or _digest(_without_rules(messages)) in known

        return fmean(
            bool(each.turns) and all(is_known(turn.messages) for turn in each.turns)
            for each in episodes
        )


def in_episodes(episodes: Iterable[Episode]) -> Iterator[Messages]:
    return (turn.messages for each in episodes for turn in each.turns)


def in_traces(traces: Iterable[Trace], any_rules: bool) -> Iterator[Messages]:
    """A file may have another system message than the game."""
    for content in {each.origin: each.content for each in traces}.values():
        if not isinstance(content, str):
            prompts = [content[:i] for i, each in enumerate(content) if each["role"] == "assistant"]
            yield from map(_without_rules, prompts) if any_rules else prompts


def _without_rules(messages: Messages) -> Messages:
    return [each for each in messages if each["role"] != "system"]


def _digest(messages: Messages) -> str:
    text = json.dumps([(each["role"], each["content"].split()) for each in messages])
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _stored(run: Path) -> set[str] | None:
    if not (file := run / "seen.jsonl").exists():
        return None
    return {digest for line in read_lines(file) for digest in line["observations"]}
