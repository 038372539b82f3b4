"""Plays one row of a dataset as a match, with TRL-style tools and environments."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from playtune.games import tools as calling
from playtune.games.given import name_of
from playtune.games.loop import Waiting
from playtune.games.side_by_side import Wait, finish
from playtune.games.types import ENVIRONMENT, PROMPT, Messages, Outcome, Step, inert
from playtune.utils.errors import ConfigError
from playtune.utils.folders import OwnFolder
from playtune.utils.seeds import OwnRandomness

OWN_REWARD = "environment_reward"


_Pool = list[tuple[Any, OwnFolder]]


class _Lease:
    """An environment and its working directory, which return to the pool when this is freed."""

    def __init__(self, factory: Callable[[], Any], pool: _Pool) -> None:
        if pool:
            self.environment, self.folder = pool.pop()
        else:
            self.folder = OwnFolder()
            with self.folder.in_use():
                self.environment = factory()
        self._return = weakref.finalize(self, pool.append, (self.environment, self.folder))

    def retire(self) -> None:
        """Never reuse this environment, because a call that hung may still change it."""
        self._return.detach()

    def __deepcopy__(self, _: Any) -> "_Lease":
        return self


class Toolbox:
    def __init__(self, tools: Sequence[calling.Tool], factory: Callable[[], Any] | None) -> None:
        self._tools, self._factory, self._pool = tools, factory, _Pool()
        try:
            lease = self.lease()
        except Exception as error:
            raise ConfigError(
                f"The environment {name_of(factory)} cannot be created without arguments: {error!r}"
            ) from error
        environment = lease.environment if lease else None
        if lease and not callable(getattr(environment, "reset", None)):
            raise ConfigError(f"{name_of(environment)} needs a method `reset(self, **row)`.")
        self.reward_name = (
            type(environment).__name__ if hasattr(environment, "get_reward") else None
        )
        self.described = calling.schemas(all_tools) if (all_tools := self.tools(lease)) else None

    def lease(self) -> _Lease | None:
        return _Lease(self._factory, self._pool) if self._factory else None

    def tools(self, lease: _Lease | None) -> list[calling.Tool]:
        return [*self._tools, *(calling.tools_of(lease.environment) if lease else ())]


def _as_trl_has_it(message: Mapping[str, str]) -> dict[str, Any]:
    if message["role"] == "assistant":
        return calling.as_message(message["content"])
    return {key: value for key, value in message.items() if key != calling.TOOLS}


@dataclass
class Task(Waiting):
    """A match in which the model answers until it stops calling tools.

    The episodes are scored afterwards, in a batch.
    """

    messages: Messages
    row: dict[str, Any]
    facts: Mapping[str, Any]
    unit: str | None
    toolbox: Toolbox
    randomness: OwnRandomness
    is_routed: bool
    """Whether the row's column `environment` chose the toolbox."""
    max_tool_calls: int | None
    tool_timeout: float

    def __post_init__(self) -> None:
        self.messages = calling.with_tools(self.messages, self.toolbox.described)
        self._lease: _Lease | None = None
        self._folder = OwnFolder()
        self._replies: list[calling.Reply] = []
        self._calls = self._failures = 0

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        with self.randomness.in_use(), self._folder.in_use():
            yield

    def begin(self) -> Step:
        if lease := self.toolbox.lease():
            self._lease, self._folder = lease, lease.folder
            row = {
                name: value
                for name, value in self.row.items()
                if name != "environment" or not self.is_routed
            }
            with self._surroundings():
                added = calling.awaited(partial(lease.environment.reset, **row))
            if not isinstance(added, str | None):
                raise ConfigError(f"`reset` returned {added!r:.100}. Return text, or None")
            self.messages[-1]["content"] += added or ""
        if self.toolbox.described or self._lease or not isinstance(self.row[PROMPT], str):
            self.row[PROMPT] = list(map(_as_trl_has_it, self.messages))
        return Step({0: self.messages})

    def wait_for(self, moves: Mapping[int, str]) -> Wait | None:
        calls = self._calls_in(moves[0])
        if not calls or self._replies or self._is_over_the_limit(calls):
            return None
        return Wait(partial(self._make, calls), self.tool_timeout)

    async def _make(self, calls: Sequence[calling.Call]) -> None:
        """Run the tool calls of one answer in order, since each may depend on the previous one."""
        tools = self.toolbox.tools(self._lease)
        for call in calls:
            reply = await calling.reply_to(call, tools, self.tool_timeout, self._surroundings)
            self._replies.append(reply)
            if reply.has_hung and self._lease:
                self._lease.retire()

    def _calls_in(self, answer: str) -> list[calling.Call]:
        return calling.calls_in(answer) if self.toolbox.described else []

    def _is_over_the_limit(self, calls: Sequence[calling.Call]) -> bool:
        return self.max_tool_calls is not None and self._calls + len(calls) > self.max_tool_calls

    def step(self, moves: Mapping[int, str]) -> Step:
        if not (calls := self._calls_in(answer := moves[0])):
            return self._end("" if answer.strip() else "invalid: no answer")
        if self._is_over_the_limit(calls):
            return self._end(f"invalid: over {self.max_tool_calls} tool calls")
        if wait := self.wait_for(moves):  # the caller has not run the tool calls yet
            finish([wait])
        self.messages = [*self.messages, {"role": "assistant", "content": inert(answer)}]
        for call, reply in zip(calls, self._replies, strict=True):
            self._calls, self._failures = self._calls + 1, self._failures + reply.has_failed
            name = call.name[:100].encode(errors="replace").decode()
            self.messages.append({"role": "tool", "name": inert(name), "content": reply})
        self._replies = []
        return Step({0: self.messages})

    def abandon(self, seat: int) -> Step:
        return self._end("invalid: the match outgrew the context")

    def _end(self, fault: str) -> Step:
        facts = dict(self.facts)
        if self.toolbox.described:
            facts |= {"tool_calls": self._calls, "tool_failures": self._failures}
        if self._lease and (name := self.toolbox.reward_name):
            with self._surroundings():
                facts[OWN_REWARD] = {name: calling.awaited(self._lease.environment.get_reward)}
        columns = self.row | ({ENVIRONMENT: self._lease} if self._lease else {})
        ended = Outcome(
            score=0.0, valid=not fault, action=fault, facts=facts, unit=self.unit, columns=columns
        )
        return Step(outcomes={0: ended})
