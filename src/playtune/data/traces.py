"""Reads traces, which are rows in OpenAI, TRL, ShareGPT or Alpaca format, or rendered text."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from playtune.games.messages import CALLS, as_text, fields_of, is_message, read_message
from playtune.games.tools import TOOLS, with_tools
from playtune.games.types import Messages
from playtune.rows.cells import literal
from playtune.rows.columns import lower
from playtune.rows.opening import open_split
from playtune.rows.source import Record, Source, Wanted
from playtune.utils import files
from playtune.utils.errors import ConfigError

REASONING = "reasoning_content"
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
SHAPES = (
    'A trace needs "messages", "conversations", "prompt" and "completion", '
    '"instruction" and "output", or "text"'
)
_SHAPES = (
    {"messages"},
    {"conversations"},
    {"prompt", "completion"},
    {"instruction", "output"},
    {"text"},
)
# OpenAI, ms-swift, Axolotl and others use these keys to mask an answer out of the loss.
_LOSS_FLAGS = ("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "train", "training")
_LABELS = ("label", "kto_tag")
# In some datasets, `reasoning` holds a mode or an effort level instead of the reasoning itself.
_MODES = ("", "on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
_OF_A_MESSAGE = {"role", "from", "content", "value", *CALLS}
_OF_A_CALL = {"name", "id", "tool_call_id"}


@dataclass(frozen=True)
class Trace:
    origin: str
    content: Messages | str
    """The conversation, as messages or as text that a chat template has already rendered."""
    untaught: frozenset[int] = frozenset()
    """The indices of messages that get no loss even if they are answers."""
    unused: tuple[str, ...] = ()
    """The keys of the row that were ignored."""


def _is_header(names: list[str]) -> bool:
    known = set(map(lower, names))
    return any(known >= shape for shape in _SHAPES)


def open_traces(data: Any) -> Source:
    """Open a file, a folder, a published dataset, or rows that are given as a Python object."""
    fix = "use one of the forms in docs/data.md"
    wanted = Wanted(_is_header, "a trace's columns", fix, "trace", files.MAX_FILE_BYTES)
    return open_split(data, wanted, name="the traces")


def read_traces(source: Source) -> list[Trace]:
    if not len(source):
        raise ConfigError(f"{source.name} is empty. {SHAPES}.")
    return [parse_trace(record.origin, _values_of(record)) for record in source]


def _values_of(record: Record) -> Any:
    """Return a record's value. For a table's row, drop empty cells and parse cells with lists."""
    if not record.delimiter:
        return record.value
    row = {lower(name): cell for name, cell in record.value.items() if cell != ""}
    return row | {name: literal(row[name]) for name in ("history", TOOLS) if name in row}


def parse_trace(origin: str, record: Any) -> Trace:
    fields = {"messages": record} if isinstance(record, list) else fields_of(record)
    try:
        if not _is_taught(fields, (*_LOSS_FLAGS, *_LABELS)):
            raise ValueError("it is marked as an example not to learn from. Remove it")
        for name in (flag for flag in _LOSS_FLAGS if isinstance(fields.get(flag), list)):
            raise ValueError(f'its {name} is a list. Put "loss": false on the answers to leave out')
        if turns := _prompt_and_rest(fields):
            trace = _conversation(origin, fields, *turns)
            trace = with_its_tools(trace, _take_tools(fields))
        elif "text" in fields:
            trace = Trace(origin, as_text(fields.pop("text")))
        else:
            raise ValueError(f"not a trace. {SHAPES}")
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}.") from None
    return replace(trace, unused=(*_unread(fields), *trace.unused))


def without_reasoning(trace: Trace) -> Trace:
    if isinstance(trace.content, str):
        return trace
    messages = [
        {key: text for key, text in message.items() if key != REASONING}
        for message in trace.content
    ]
    return replace(trace, content=messages)


def with_its_tools(trace: Trace, described: str | None) -> Trace:
    """Add these tool schemas to a trace, unless the trace already lists tools."""
    if isinstance(trace.content, str):
        return trace
    return replace(trace, content=with_tools(trace.content, described))


def _described(tools: Any) -> str | None:
    """Return tool schemas as JSON text, or None. Datasets store them as a list or as JSON text."""
    with suppress(ValueError, RecursionError):
        tools = json.loads(tools) if isinstance(tools, str) and tools else tools
    are_schemas = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    return json.dumps(tools, ensure_ascii=False) if tools and are_schemas else None


def _prompt_and_rest(fields: dict[str, Any]) -> tuple[list[Any], list[Any]] | None:
    """Return the prompt's messages and the later ones, removing the keys it reads from `fields`."""
    take = fields.pop
    match fields:
        case {"messages": list()}:
            return [], take("messages")
        case {"conversations": list()}:
            return [], take("conversations")
        case {"prompt": _, "completion": _}:
            return _listed(take("prompt"), "user"), _listed(take("completion"), "assistant")
        case {"instruction": _, "output": _}:
            asked = (as_text(take(key, "")) for key in ("instruction", "context", "input"))
            question, output = "\n\n".join(filter(str.strip, asked)), take("output")
            pairs = take("history", [])
            if not isinstance(pairs, list) or any(
                type(entry) is not list or len(entry) != 2 for entry in pairs
            ):
                raise ValueError('"history" must be a list of [question, answer] pairs')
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
            return "" if text.strip() in answer else as_text(text)
    return ""


def _is_taught(fields: dict[str, Any], flags: tuple[str, ...] = _LOSS_FLAGS) -> bool:
    return not any(_flag(fields.get(name)) is False for name in flags)


def _flag(value: Any) -> bool | None:
    """Parse a flag. Return None if the value is neither true nor false, such as a weight of 0.5."""
    text = str(value).lower().removesuffix(".0") if isinstance(value, str | int | float) else ""
    return {"true": True, "1": True, "false": False, "0": False}.get(text)


def _unread(fields: dict[str, Any]) -> list[str]:
    flags = [name for name in _LOSS_FLAGS if _flag(fields.get(name)) is not None]
    return [name for name, value in fields.items() if name not in flags and value not in ("", [])]


def _conversation(origin: str, fields: dict[str, Any], prompt: list[Any], rest: list[Any]) -> Trace:
    """Build a trace from `prompt + rest`. It removes the keys that it uses from `fields`."""
    turns, system = [fields_of(turn) for turn in prompt + rest], fields.pop("system", None)
    messages = list(map(_message, turns))
    is_taught = [index >= len(prompt) and _is_taught(turn) for index, turn in enumerate(turns)]
    unused = [
        f"a message's {name}"
        for turn, message in zip(turns, messages, strict=True)
        for name in _unread(turn)
        if name not in _OF_A_MESSAGE and not (message["role"] == "tool" and name in _OF_A_CALL)
    ]
    for last in messages[-1:]:
        if last["role"] == "assistant" and REASONING not in last:
            reasoning = _take_reasoning(fields, last["content"])
            last |= {REASONING: reasoning} if reasoning else {}
    if system and messages[:1] != [opening := {"role": "system", "content": as_text(system)}]:
        if messages and messages[0]["role"] == "system":
            raise ValueError('"system" differs from its first message. Remove one of them')
        messages, is_taught = [opening, *messages], [False, *is_taught]
    answers = [
        message["content"]
        for message, taught in zip(messages, is_taught, strict=True)
        if taught and message["role"] == "assistant"
    ]
    opening_prompt = takewhile(lambda message: message["role"] != "assistant", messages)
    has_prompt = any(message["content"].strip() for message in opening_prompt)
    if not has_prompt or not answers or not all(map(str.strip, answers)):
        raise ValueError("it needs a prompt, then an assistant's answer that is not empty")
    untaught = frozenset(index for index, taught in enumerate(is_taught) if not taught)
    return Trace(origin, messages, untaught, tuple(dict.fromkeys(unused)))


def _message(fields: dict[str, Any]) -> dict[str, str]:
    """Read a message, and take its reasoning and its tools out of `fields`."""
    message = read_message(fields)
    if message["role"] == "assistant" and (
        reasoning := _take_reasoning(fields, message["content"])
    ):
        message[REASONING] = reasoning
    return message | ({TOOLS: listed} if (listed := _take_tools(fields)) else {})
