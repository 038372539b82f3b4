"""Reads chat messages in the formats of OpenAI, TRL and ShareGPT."""

import json
import re
from collections.abc import Mapping
from typing import Any

from playtune.games.tools import with_written_calls
from playtune.games.types import Messages
from playtune.rows.cells import is_empty

ROLES = ("system", "user", "assistant", "tool")
CALLS = ("tool_calls", "function_call")
_ROLE_NAMES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
_MARKER = re.compile(r"<\|(?:im_start|start_header_id)\|>|<start_of_turn>")
_SURROGATE = re.compile("[\ud800-\udfff]")


def fields_of(value: Any) -> dict[str, Any]:
    """Return a mapping with its keys in lower case, and without the nulls that tables fill in."""
    pairs = value.items() if isinstance(value, Mapping) else ()
    return {str(key).strip().lower(): item for key, item in pairs if not _is_null(item)}


def _is_null(value: Any) -> bool:
    return not isinstance(value, str) and is_empty(value)


def is_message(value: Any) -> bool:
    keys = fields_of(value).keys()
    return bool(keys & {"role", "from"} and keys & {"content", "value", *CALLS})


def is_plain_message(value: Any) -> bool:
    """Tell whether a chat template can render the value. Qwen3's silently drops unknown roles."""
    has_role = isinstance(value, Mapping) and value.get("role") in ROLES
    return has_role and isinstance(value.get("content"), str)


def read_message(value: Any) -> dict[str, str]:
    """Return a message's role and text, with any tool calls written out, or raise ValueError."""
    fields = fields_of(value)
    role = str(fields.get("role", fields.get("from"))).strip().lower()
    if not is_message(fields) or role not in _ROLE_NAMES:
        raise ValueError(
            f'each message needs a "role" ({", ".join(ROLES)}) and "content", '
            f"but one is {value!r:.100}"
        )
    content = fields.get("content", fields.get("value", ""))
    message = {"role": _ROLE_NAMES[role], "content": as_text(content)}
    calls = {name: fields[name] for name in CALLS if name in fields}
    if role in ("function_call", "tool_call"):  # ShareGPT has the call itself as the content
        calls, message["content"] = {"tool_calls": _json_or_text(message["content"])}, ""
    return with_written_calls(message | calls) if calls else message


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def as_text(content: Any) -> str:
    """Return text, a whole number or a list of text parts as one text, or raise ValueError."""
    if type(content) is int:  # a table may store an answer such as 42 as a number
        return str(content)
    if not isinstance(text := content, str):
        parts = content if isinstance(content, list) else [content]
        texts = [fields_of(part).get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(part, str) for part in texts):
            raise ValueError(f"{content!r:.60} is not text. Only text can be trained on")
        text = "".join(map(str, texts))
    if not text.isascii() and _SURROGATE.search(text):
        raise ValueError(
            "it contains invalid Unicode, which truncated text can cause. Remove that character"
        )
    return text


def read_prompt(prompt: Any) -> Messages:
    """Return a prompt, given as text or as messages, as a list of messages, or raise ValueError."""
    if isinstance(prompt, str):
        messages = [{"role": "user", "content": as_text(prompt)}]
    elif isinstance(prompt, list | tuple) and prompt:
        messages = list(map(_with_its_tools_name, prompt))
    else:
        raise ValueError(f"its prompt is {prompt!r:.100}. Give it text, or a list of messages")
    for message in messages:
        if "<" in message["content"] and (marker := _MARKER.search(message["content"])):
            raise ValueError(
                f"its prompt has {marker[0]}, from a chat template. Give the messages without it"
            )
    if messages[-1]["role"] == "assistant":
        raise ValueError("its prompt ends with the start of an answer. Remove that message")
    return messages


def _with_its_tools_name(value: Any) -> dict[str, str]:
    message = read_message(value)
    name = message["role"] == "tool" and value.get("name")
    return message | {"name": str(name)} if name else message
