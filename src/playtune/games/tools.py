"""Describes, parses and runs tool calls. Every model uses Qwen's format for calls."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from playtune.games import given
from playtune.games.event_loop import run_until_done
from playtune.games.side_by_side import Surroundings, call_tool, is_interruption
from playtune.games.types import Messages, inert
from playtune.utils.errors import ConfigError, first_line
from playtune.utils.secrets import without_secrets
from playtune.utils.time_limit import TimedOut

Tool = Callable[..., Any]

TOOLS = "tools"
"""The key of a conversation's first message that holds its tools' schemas, as JSON."""
LONGEST_RESULT = 10_000  # characters
OPENING, CLOSING = "<tool_call>", "</tool_call>"
_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>\s*", re.S)
_FORM = '{"name": NAME, "arguments": {...}}'
CONVENTION = f"To call one of these tools, write {OPENING}\n{_FORM}\n</tool_call>"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any] | None
    """The call's arguments, or None if the call cannot be parsed."""


def calls_in(answer: str) -> list[Call]:
    return [_read(match[1]) for match in _CALL.finditer(answer)]


def _read(text: str) -> Call:
    match _object_in(text):
        case [{"name": str(name)} as call] if isinstance(call.get("arguments", {}), dict):
            return Call(name, call.get("arguments", {}))
    return Call("", None)


def written(content: str, calls: Iterable[Call]) -> str:
    """Return an answer's text, followed by its tool calls in Qwen's format."""
    texts = (json.dumps(call._asdict(), ensure_ascii=False) for call in calls)
    return "\n".join(
        [*filter(None, [content]), *(f"{OPENING}\n{text}\n</tool_call>" for text in texts)]
    )


def with_written_calls(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return an OpenAI-style or TRL-style message with its tool calls written into its text.

    Raise ValueError if a call is malformed.
    """
    fields = {name: value for name, value in message.items() if value is not None}
    several, one = fields.pop("tool_calls", None), fields.pop("function_call", None)
    listed = several or one or []
    calls = []
    for call in listed if isinstance(listed, list) else [listed]:
        match call.get("function") or call if isinstance(call, Mapping) else None:
            case {"name": str(name), "arguments": str(text)} if parsed := _object_in(text):
                calls.append(Call(name, parsed[0]))
            case {"name": str(name), "arguments": Mapping() as arguments}:
                # A table fills in the arguments of other tools with null.
                calls.append(
                    Call(
                        name, {key: value for key, value in arguments.items() if value is not None}
                    )
                )
            case _:
                raise ValueError(f"{call!r:.100} is not a tool call. Write it as {_FORM}")
    return fields | {"content": written(fields.get("content", ""), calls)} if calls else fields


def _object_in(text: str) -> list[dict[str, Any]]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return [value]
    return []


def as_message(answer: str) -> dict[str, Any]:
    """Parse an answer into the message that TRL would pass to rewards."""
    calls = calls_in(answer)
    if not calls or any(call.arguments is None for call in calls):
        return {"role": "assistant", "content": answer}
    parsed = [{"type": "function", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": _CALL.sub("", answer).strip(), "tool_calls": parsed}


def schemas(tools: Sequence[Tool]) -> str:
    """Return the tools' JSON schemas as text."""
    from transformers.utils import get_json_schema

    by_name = {}
    for tool in tools:
        name = given.name_of(tool)
        if name in by_name:
            raise ConfigError(f"Two tools are called {name}. Rename one.")
        try:
            by_name[name] = get_json_schema(tool)
        except Exception as error:
            raise ConfigError(
                f"The tool {name} cannot be described to the model: {first_line(error)}\n"
                "A tool is a function with typed arguments, and a docstring that lists them "
                "under `Args:`."
            ) from None
    return json.dumps(list(by_name.values()), ensure_ascii=False)


def tools_of(environment: object) -> list[Tool]:
    """Return an environment's tools: its public methods, except `reset` and `get_reward`."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    public = (name for name in names if name[0] != "_" and name not in ("reset", "get_reward"))
    return [getattr(environment, name) for name in public]


def awaited(function: Callable[[], Any]) -> Any:
    """Return the result of a function that may be async."""
    value = function()
    return run_until_done(value) if inspect.isawaitable(value) else value


class Reply(str):
    """The text that the model gets as the result of a tool call."""

    has_failed = has_hung = False
    listed: list[Any] | None = None
    """The result, if it was a list. TRL passes a list to rewards as it is, and all else as text."""

    def __deepcopy__(self, _: Any) -> "Reply":
        return self


async def reply_to(
    call: Call, tools: Sequence[Tool], timeout: float, surroundings: Surroundings = nullcontext
) -> Reply:
    value, failure = None, None
    try:
        if call.arguments is None:
            raise ValueError(f"A call must be JSON of the form {_FORM}")
        if not (
            tool := next((known for known in tools if given.name_of(known) == call.name), None)
        ):
            raise ValueError(f"Tool {call.name:.100} not found.")
        text = str(value := await call_tool(tool, call.arguments, timeout, surroundings))
    except BaseException as error:
        if is_interruption(error):
            raise
        cause = f"No result in {timeout:g} s." if isinstance(error, TimedOut) else str(error)
        text, failure = str({"error": without_secrets(cause)}), type(error)
    text = text.encode(errors="replace").decode()  # JSON escapes can produce invalid Unicode
    reply = Reply(inert(text[:LONGEST_RESULT]) + " [cut short]" * (len(text) > LONGEST_RESULT))
    reply.has_failed, reply.has_hung = bool(failure), failure is TimedOut
    reply.listed = value if isinstance(value, list) else None
    return reply


def run(call: Call, tools: Sequence[Tool], timeout: float) -> tuple[str, bool]:
    """Run a single call. Return the text that the model gets, and whether the call failed."""
    reply = run_until_done(reply_to(call, tools, timeout))
    return reply, reply.has_failed


def with_tools(messages: Messages, described: str | None) -> Messages:
    return [{TOOLS: described} | messages[0], *messages[1:]] if described else messages


def apart(messages: Messages) -> tuple[Messages, list[dict[str, Any]] | None]:
    """Return the conversation and its tools' schemas, as `apply_chat_template` takes them."""
    if not (schemas := described_in(messages)):
        return messages, None
    first = {key: value for key, value in messages[0].items() if key != TOOLS}
    return [first, *messages[1:]], schemas


def described_in(messages: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    return list(json.loads(messages[0].get(TOOLS, "[]"))) if messages else []
