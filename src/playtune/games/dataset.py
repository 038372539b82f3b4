"""Rows with a prompt as a game, with tools and environments as TRL has them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import Field, ValidationError

from playtune.games import tools as calling
from playtune.games.given import name_of
from playtune.games.rows import Index, Row, Rows, as_messages, open_sources
from playtune.games.types import (
    ENVIRONMENT,
    PROMPT,
    Episode,
    Game,
    Match,
    Messages,
    Outcome,
    Split,
    Step,
    inert,
)
from playtune.utils.errors import ConfigError, invalid_value
from playtune.utils.seeds import OwnRandomness

OWN_REWARD = "environment_reward"
ANSWERS = ("ground_truth", "answer", "solution", "target", "completion")


def answer_in(row: Mapping[str, Any]) -> str | None:
    """The first of those columns that holds text or a number."""
    known = {str(name).casefold(): each for name, each in row.items()}
    values = (known.get(name) for name in ANSWERS)
    plain = (each for each in values if isinstance(each, str | int | float) and each == each)
    return next((str(each) for each in plain if each != ""), None)


class DatasetGame(Game):
    """`score` is a reward, or a list of them, and judges held-out rows."""

    data: Any = Field(default=None, repr=False)
    score: Any = None
    test_data: Any = Field(default=None, repr=False)
    tools: tuple[Callable[..., Any], ...] = ()
    environment_factory: Callable[[], Any] | dict[str, Callable[[], Any]] | None = None
    prompt_column: str | None = None
    system_prompt: str | None = None
    max_tool_calls: int = Field(default=8, ge=0, le=500)
    tool_timeout: float = Field(default=30, gt=0, le=1_000_000)

    def __init__(self, data: Any = None, **options: Any) -> None:
        try:
            super().__init__(**({} if data is None else {"data": data}), **options)
        except ValidationError as error:
            raise invalid_value(error, "game.") from None
        if self.data is None and not callable(self.environment_factory):
            raise ConfigError("This game needs rows with a prompt. Pass --data FILE_OR_NAME.")
        self._check_routes(self.rows)

    @cached_property
    def rows(self) -> Rows:
        data = [{}] if self.data is None else self.data
        sources = open_sources(data, self.test_data, self.prompt_column)
        return Rows(*sources, self.prompt_column, by_row=self.environment_factory is not None)

    @cached_property
    def toolboxes(self) -> dict[str | None, "_Toolbox"]:
        """By the name that a row's `environment` gives."""
        factories = self.environment_factory
        named: Mapping[Any, Any] = factories if isinstance(factories, dict) else {None: factories}
        return {name: _Toolbox(self.tools, each) for name, each in named.items()}

    def _check_routes(self, rows: Rows) -> None:
        if not isinstance(factories := self.environment_factory, dict):
            return
        for source in (each.source for each in rows.indexes):
            for place, row in enumerate(source.values(None)):
                if (name := row.get("environment")) not in list(factories):
                    raise ConfigError(
                        f"{source.origin(place)} has the environment {name!r:.100}. Name one of "
                        f"{', '.join(factories)}."
                    )

    @property
    def columns(self) -> set[str]:
        """Those that every split can give to a reward."""
        shared = set.intersection(*({*each.source.columns} for each in self.rows.indexes))
        return shared | ({ENVIRONMENT} if self.environment_factory else set())

    def match(self, split: Split, seed: int) -> "_Task":
        return self._task(*self.rows.deal(split, seed), OwnRandomness(split, seed))

    def _task(self, index: Index, place: int, randomness: OwnRandomness) -> "_Task":
        row = dict.fromkeys(index.source.columns) | deepcopy(index.source.row(place))
        row[PROMPT] = row[index.column] if index.column else [{"role": "user", "content": ""}]
        unit = None if self.rows.is_one_row else f"{int(index.keys[place]):016x}"
        return _Task(self, row, index.source.origin(place), unit, randomness)

    def longest_prompts(self) -> Iterator[tuple[str, Messages]]:
        """With their origins. An environment's own text is not counted."""
        for index in self.rows.indexes:
            for place in index.longest:
                task = self._task(index, place, OwnRandomness())
                yield task.origin, task.messages

    def demonstration(self, seed: int) -> Messages | None:
        """The row's `completion`, or else its answer."""
        task = self.match("train", seed)
        match taught := task.row.get("completion") or answer_in(task.row):
            case [{"role": _}, *_]:
                turns = taught
            case str() | int() | float():
                turns = [{"role": "assistant", "content": str(taught)}]
            case _:
                return None
        return [*task.begin().observations[0], *map(calling.with_written_calls, turns)]

    def pose(self, text: str) -> Messages:
        opening = self.match("final", 0).begin().observations[0]
        rules = [each for each in opening[:1] if each["role"] == "system"]
        asked = [*rules, {"role": "user", "content": text}]
        return calling.with_tools(asked, opening[0].get(calling.TOOLS))

    def without(self, keys: Collection[int]) -> "DatasetGame":
        """One that does not train on the prompts with these hashes."""
        copy = self.model_copy()
        vars(copy)["rows"] = self.rows.without(keys)
        return copy

    def files(self) -> list[Path]:
        return [each.source.file for each in self.rows.indexes if each.source.file]

    def remarks(self) -> list[str]:
        return self.rows.remarks

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        values = defaultdict(list)
        for each in episodes:
            for name in each.facts.keys() & {"tool_calls", "tool_failures"}:
                values[name].append(each.facts[name])
        return {name: fmean(values[name]) for name in sorted(values)}


class _Lease:
    """An environment goes back to its pool when no match or episode holds this."""

    def __init__(self, environment: Any, pool: list[Any]) -> None:
        self.environment = environment
        weakref.finalize(self, pool.append, environment)

    def __deepcopy__(self, _: Any) -> "_Lease":
        return self


class _Toolbox:
    def __init__(self, tools: Sequence[calling.Tool], factory: Callable[[], Any] | None) -> None:
        self._tools, self._factory, self._pool = tools, factory, list[Any]()
        try:
            lease = self.lease()
        except Exception as error:
            raise ConfigError(
                f"The environment {name_of(factory)} cannot be made without arguments: {error!r}"
            ) from error
        own = lease.environment if lease else None
        if lease and not callable(getattr(own, "reset", None)):
            raise ConfigError(f"{name_of(own)} needs a method `reset(self, **row)`.")
        self.reward_name = type(own).__name__ if hasattr(own, "get_reward") else None
        self.described = calling.schemas(found) if (found := self.tools(lease)) else None

    def lease(self) -> _Lease | None:
        if not self._factory:
            return None
        return _Lease(self._pool.pop() if self._pool else self._factory(), self._pool)

    def tools(self, lease: _Lease | None) -> list[calling.Tool]:
        return [*self._tools, *(calling.tools_of(lease.environment) if lease else ())]


class _Task(Match):
    """The model answers until it calls no tool. The score is given afterwards, to all at once."""

    def __init__(
        self, game: DatasetGame, row: Row, origin: str, unit: str | None, randomness: OwnRandomness
    ) -> None:
        self.row, self.origin = row, origin
        self._game, self._unit, self._randomness = game, unit, randomness
        self._is_routed = isinstance(game.environment_factory, dict)
        self._toolbox = game.toolboxes[row["environment"] if self._is_routed else None]
        self._lease: _Lease | None = None
        self._calls = self._failures = 0
        messages = as_messages(row[PROMPT])
        if game.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": game.system_prompt})
        self.messages = calling.with_tools(messages, self._toolbox.described)

    def begin(self) -> Step:
        if lease := self._toolbox.lease():
            self._lease = lease
            row = {n: e for n, e in self.row.items() if n != "environment" or not self._is_routed}
            with self._randomness.in_use():
                added = calling.awaited(partial(lease.environment.reset, **row))
            if not isinstance(added, str | None):
                raise ConfigError(f"`reset` returned {added!r:.100}. Return text, or None")
            self.messages[-1]["content"] += added or ""
        if self._toolbox.described or self._lease or not isinstance(self.row[PROMPT], str):
            self.row[PROMPT] = [{"role": e["role"], "content": e["content"]} for e in self.messages]
        return Step({0: self.messages})

    def step(self, moves: Mapping[int, str]) -> Step:
        answer = moves[0]
        calls = calling.calls_in(answer) if self._toolbox.described else []
        if not calls:
            return self._end("" if answer.strip() else "invalid: no answer")
        if self._calls + len(calls) > self._game.max_tool_calls:
            return self._end(f"invalid: over {self._game.max_tool_calls} tool calls")
        self.messages = [*self.messages, {"role": "assistant", "content": inert(answer)}]
        for call in calls:
            with self._randomness.in_use():
                tools = self._toolbox.tools(self._lease)
                result, failed = calling.run(call, tools, self._game.tool_timeout)
            self._calls, self._failures = self._calls + 1, self._failures + failed
            name = call.name[:100].encode(errors="replace").decode()
            self.messages.append({"role": "tool", "name": inert(name), "content": inert(result)})
        return Step({0: self.messages})

    def abandon(self, seat: int) -> Step:
        return self._end("invalid: the match outgrew the context")

    def _end(self, fault: str) -> Step:
        facts: dict[str, Any] = {"row": self.origin}
        if self._toolbox.described:
            facts |= {"tool_calls": self._calls, "tool_failures": self._failures}
        if self._lease and (name := self._toolbox.reward_name):
            with self._randomness.in_use():
                facts[OWN_REWARD] = {name: calling.awaited(self._lease.environment.get_reward)}
        columns = self.row | ({ENVIRONMENT: self._lease} if self._lease else {})
        ended = Outcome(
            score=0.0, valid=not fault, action=fault, facts=facts, unit=self._unit, columns=columns
        )
        return Step(outcomes={0: ended})
