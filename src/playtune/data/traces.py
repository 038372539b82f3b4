"""Reads traces: the records of a file, each with its line, in the forms that datasets use.

A file is JSON Lines, an array or indented objects. A record is in OpenAI's, TRL's, ShareGPT's or
Alpaca's form, or is rendered text.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from playtune.games.tools import TOOLS, with_tools, with_written_calls
from playtune.games.types import Messages
from playtune.utils.errors import ConfigError
from playtune.utils.files import read_text
from playtune.utils.records import json_records

REASONING = "reasoning_content"
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
SHAPES = (
    'A trace needs "messages", "conversations", "prompt" and "completion", '
    '"instruction" and "output", or "text".'
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_CALLS = ("tool_calls", "function_call")
# How OpenAI, ms-swift, Axolotl and others mark an answer that is not to be learned.
_LOSS_FLAGS = ("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "train", "training")
_LABELS = ("label", "kto_tag")
# Some datasets say under `reasoning` whether to reason, or how hard.
_MODES = ("", "on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
_OF_A_MESSAGE = {"role", "from", "content", "value", *_CALLS}
_OF_A_CALL = {"name", "id", "tool_call_id"}
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Trace:
    origin: str
    content: Messages | str
    """A conversation, or one that a chat template has rendered already."""
    untaught: frozenset[int] = frozenset()
    """The indices of messages that get no loss even if they are answers."""
    unused: tuple[str, ...] = ()
    """The keys that were not read."""


def read_traces(path: Path) -> list[Trace]:
    records = json_records(path, read_text(path), "trace", lambda own: own and is_message(own[0]))
    if not (traces := [parse_trace(each.origin, each.value) for each in records]):
        raise ConfigError(f"{path} is empty. {SHAPES}")
    return traces


class _Unusable(ValueError):
    pass


def is_message(value: Any) -> bool:
    fields = _fields(value)
    return bool(fields.keys() & {"role", "from"} and fields.keys() & {"content", "value", *_CALLS})


def parse_trace(origin: str, record: Any) -> Trace:
    fields = {"messages": record} if isinstance(record, list) else _fields(record)
    try:
        if not _is_taught(fields, (*_LOSS_FLAGS, *_LABELS)):
            raise _Unusable("it is marked as an example not to learn from. Remove it.")
        for name in (each for each in _LOSS_FLAGS if isinstance(fields.get(each), list)):
            raise _Unusable(f'its {name} is a list. Put "loss": false on the answers to leave out.')
        if turns := _prompt_and_rest(fields):
            trace = _conversation(origin, fields, *turns)
            trace = with_its_tools(trace, _take_tools(fields))
        elif "text" in fields:
            trace = Trace(origin, _text(fields.pop("text")))
        else:
            raise _Unusable(f"not a trace. {SHAPES}")
    except _Unusable as error:
        raise ConfigError(f"{origin}: {error}") from None
    return replace(trace, unused=(*_unread(fields), *trace.unused))


def without_reasoning(trace: Trace) -> Trace:
    if isinstance(trace.content, str):
        return trace
    messages = [{key: own for key, own in e.items() if key != REASONING} for e in trace.content]
    return replace(trace, content=messages)


def with_its_tools(trace: Trace, described: str | None) -> Trace:
    """Unless it lists its own."""
    if isinstance(trace.content, str):
        return trace
    return replace(trace, content=with_tools(trace.content, described))


def _described(tools: Any) -> str | None:
    """Datasets often keep the schemas as a text of JSON."""
    with suppress(ValueError, RecursionError):
        tools = json.loads(tools) if isinstance(tools, str) and tools else tools
    are_schemas = isinstance(tools, list) and all(isinstance(each, dict) for each in tools)
    return json.dumps(tools, ensure_ascii=False) if tools and are_schemas else None


def _fields(value: Any) -> dict[str, Any]:
    """Tables write null for the columns that a row does not use."""
    pairs = value.items() if isinstance(value, dict) else ()
    return {key.strip().lower(): item for key, item in pairs if item is not None}


def _prompt_and_rest(fields: dict[str, Any]) -> tuple[list[Any], list[Any]] | None:
    """Takes out of `fields` what it reads."""
    take = fields.pop
    match fields:
        case {"messages": list()}:
            return [], take("messages")
        case {"conversations": list()}:
            return [], take("conversations")
        case {"prompt": _, "completion": _}:
            return _listed(take("prompt"), "user"), _listed(take("completion"), "assistant")
        case {"instruction": _, "output": _}:
            asked = (_text(take(each, "")) for each in ("instruction", "context", "input"))
            question, output = "\n\n".join(filter(str.strip, asked)), take("output")
            pairs = take("history", [])
            if not isinstance(pairs, list) or any(
                type(x) is not list or len(x) != 2 for x in pairs
            ):
                raise _Unusable('"history" must be a list of [question, answer] pairs.')
            return [], [
                {"role": role, "content": content}
                for pair in (*pairs, (question, output))
                for role, content in zip(("user", "assistant"), pair, strict=True)
            ]
    return None


def _listed(part: Any, role: str) -> list[Any]:
    is_listed = isinstance(part, list) and part and is_message(part[0])
    return part if is_listed else [{"role": role, "content": part}]


def _take_tools(fields: dict[str, Any]) -> str | None:
    if described := _described(fields.get(TOOLS)):
        del fields[TOOLS]
    return described


def _take_reasoning(fields: dict[str, Any], answer: str) -> str:
    for name in _REASONING_KEYS:
        if isinstance(text := fields.get(name), str) and text.strip().lower() not in _MODES:
            del fields[name]
            return "" if text.strip() in answer else _text(text)
    return ""


def _is_taught(fields: dict[str, Any], flags: tuple[str, ...] = _LOSS_FLAGS) -> bool:
    return not any(_flag(fields.get(name)) is False for name in flags)


def _flag(value: Any) -> bool | None:
    """None for what is neither a yes nor a no, such as a weight of a half."""
    text = str(value).lower().removesuffix(".0") if isinstance(value, str | int | float) else ""
    return {"true": True, "1": True, "false": False, "0": False}.get(text)


def _unread(fields: dict[str, Any]) -> list[str]:
    flags = [name for name in _LOSS_FLAGS if _flag(fields.get(name)) is not None]
    return [name for name, value in fields.items() if name not in flags and value not in ("", [])]


def _conversation(origin: str, fields: dict[str, Any], prompt: list[Any], rest: list[Any]) -> Trace:
    """Takes out of `fields` what it reads."""
    turns, system = [_fields(each) for each in prompt + rest], fields.pop("system", None)
    messages = list(map(_message, turns))
    is_taught = [index >= len(prompt) and _is_taught(each) for index, each in enumerate(turns)]
    unused = [
        f"a message's {name}"
        for each, message in zip(turns, messages, strict=True)
        for name in _unread(each)
        if name not in _OF_A_MESSAGE and not (message["role"] == "tool" and name in _OF_A_CALL)
    ]
    for last in messages[-1:]:
        if last["role"] == "assistant" and REASONING not in last:
            reasoning = _take_reasoning(fields, last["content"])
            last |= {REASONING: reasoning} if reasoning else {}
    if system and messages[:1] != [opening := {"role": "system", "content": _text(system)}]:
        if messages and messages[0]["role"] == "system":
            raise _Unusable('"system" differs from its first message. Remove one of them.')
        messages, is_taught = [opening, *messages], [False, *is_taught]
    answers = [
        message["content"]
        for message, taught in zip(messages, is_taught, strict=True)
        if taught and message["role"] == "assistant"
    ]
    opening_prompt = takewhile(lambda message: message["role"] != "assistant", messages)
    has_prompt = any(message["content"].strip() for message in opening_prompt)
    if not has_prompt or not answers or not all(map(str.strip, answers)):
        raise _Unusable("it needs a prompt, then an assistant's answer that is not empty.")
    untaught = frozenset(index for index, taught in enumerate(is_taught) if not taught)
    return Trace(origin, messages, untaught, tuple(dict.fromkeys(unused)))


def _message(fields: dict[str, Any]) -> dict[str, str]:
    """Takes the reasoning and the tools out of `fields`."""
    role = str(fields.get("role", fields.get("from"))).strip().lower()
    if not is_message(fields) or role not in _ROLES:
        raise _Unusable('each message needs a "role" (system, user or assistant) and "content".')
    message = {
        "role": _ROLES[role],
        "content": _text(fields.get("content", fields.get("value", ""))),
    }
    try:
        message = with_written_calls(message | {name: fields.get(name) for name in _CALLS})
    except ValueError as error:
        raise _Unusable(f"{error}.") from None
    if message["role"] == "assistant" and (
        reasoning := _take_reasoning(fields, message["content"])
    ):
        message[REASONING] = reasoning
    return message | ({TOOLS: listed} if (listed := _take_tools(fields)) else {})


def _text(content: Any) -> str:
    if type(content) is int:  # as a table saves an answer such as 42
        return str(content)
    parts = content if isinstance(content, list) else [content]
    texts = [_fields(part).get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise _Unusable(f"{content!r:.60} is not text. Only text can be learned.")
    if _HALF_A_CHARACTER.search(text := "".join(map(str, texts))):
        raise _Unusable("it has half of a surrogate pair, as when text is cut short. Remove that.")
    return text
