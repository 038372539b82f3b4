"""Records the prompts that a model saw in training, to tell which final games are new to it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from playtune.data.traces import Trace
from playtune.games.sameness import hash_of, key_of
from playtune.games.types import Episode, Messages
from playtune.storage.directory import RunDirectory
from playtune.storage.migrate import seen_digest_in_1
from playtune.utils.files import read_lines

_UNIT = "unit "


class Seen:
    """The hashes of a run's training prompts, which are stored in seen.jsonl.

    If a run began without that file, its prompts are unknown, and the file is never created later.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._digests = directory, _stored(directory.path)

    def begin(self, trained_in: Path | None, trains: bool) -> None:
        """Start the record with the prompts that the weights saw in the run `trained_in`."""
        inherited = _stored(trained_in) if trained_in else None
        if inherited is not None or (trains and not trained_in):
            self._digests = inherited or set()
            self._directory.add_seen(sorted(self._digests))

    def add(self, observations: Iterable[Messages]) -> None:
        self._add(map(digest, observations))

    def add_games(self, episodes: Sequence[Episode]) -> None:
        digests = {digest(turn.messages) for episode in episodes for turn in episode.turns}
        named = (episode for episode in episodes if episode.turns and episode.unit is not None)
        self._add(
            digests | {_of_unit(episode.unit, episode.turns[0].messages) for episode in named}
        )

    def _add(self, digests: Iterable[str]) -> None:
        if self._digests is not None and (new := set(digests) - self._digests):
            self._digests |= new
            self._directory.add_seen(sorted(new))


def met_in_training(run: Path, games: Iterable[Mapping[str, Any]]) -> list[bool] | None:
    """Return whether the run's model saw each stored game in training, or None if that is unknown.

    A game was seen if training showed all of its prompts, or showed its first prompt in a game of
    the same unit.
    """
    if (known := _stored(run)) is None:
        return None

    def is_known(messages: Messages) -> bool:
        forms = (messages, _without_rules(messages))
        return any(hashed(form) in known for form in forms for hashed in (digest, seen_digest_in_1))

    def has_met(game: Mapping[str, Any]) -> bool:
        if not (prompts := [turn["messages"] for turn in game["turns"]]):
            return False
        unit = game["unit"] and game["unit"].removeprefix(f"{game.get('game')}: ")
        return _of_unit(unit, prompts[0]) in known or all(map(is_known, prompts))

    return list(map(has_met, games))


def prompts_met(run: Path) -> int | None:
    """Count the different prompts that training showed the model, if that is known."""
    known = _stored(run)
    return None if known is None else sum(not key.startswith(_UNIT) for key in known)


def in_traces(traces: Iterable[Trace], any_rules: bool) -> Iterator[Messages]:
    """Yield the prompt before each answer of the traces.

    `any_rules` removes the system messages, since those in a file may differ from the game's.
    """
    for content in {trace.origin: trace.content for trace in traces}.values():
        if not isinstance(content, str):
            prompts = [
                content[:i] for i, message in enumerate(content) if message["role"] == "assistant"
            ]
            yield from map(_without_rules, prompts) if any_rules else prompts


def _without_rules(messages: Messages) -> Messages:
    return [message for message in messages if message["role"] != "system"]


_cached_key = lru_cache(maxsize=4096)(key_of)  # Each turn repeats the earlier messages.


def digest(messages: Messages) -> str:
    """Hash the wording of a prompt."""
    keys = [_cached_key(message["content"]) for message in messages]
    return f"{hash_of(repr(keys)):016x}"


def _of_unit(unit: str | None, opening: Messages) -> str:
    return f"{_UNIT}{key_of(f'{unit} {digest(opening)}'):016x}"


def _stored(run: Path) -> set[str] | None:
    if not (file := run / "seen.jsonl").exists():
        return None
    return {key for line in read_lines(file) for key in line["observations"]}
