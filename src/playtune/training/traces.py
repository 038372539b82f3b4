"""Reads SFT traces, and turns them into batches of rows."""

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playtune.config.settings import SFT
from playtune.errors import BadInput
from playtune.games.types import Game, Messages
from playtune.model.chat import Chat
from playtune.model.rows import Row
from playtune.seeds import derive_seed

MAX_FILE_BYTES = 512 * 2**20
MAX_TRACES = 1_000_000
_ROLES = ("system", "user", "assistant")
_SHAPES = 'Each line needs "messages", or "prompt" and "completion", or "text".'


@dataclass(frozen=True)
class Trace:
    origin: str
    content: Messages | str
    """A conversation, or one that a chat template has rendered already."""
    context_messages: int = 0
    """How many leading messages are a prompt, whose answers get no loss."""


def stage_traces(stage: SFT, game: Game, run_seed: int) -> list[Trace]:
    """In training order: a file's traces shuffled anew for each pass, or fresh demonstrations."""
    count, seed = stage.steps * stage.batch_size, derive_seed(run_seed, stage.name)
    if count > MAX_TRACES:
        raise BadInput(f"{stage.name}.steps times batch_size is over {MAX_TRACES:,}. Lower either.")
    if stage.traces:
        traces, dice = read_traces(Path(stage.traces)), random.Random(seed)
        passes = -(-count // len(traces))
        return [trace for _ in range(passes) for trace in dice.sample(traces, len(traces))]
    traces = []
    for number in range(count):
        if (messages := game.demonstration(seed + number)) is None:
            raise BadInput("This game has no teacher. Pass --traces FILE or --skip-sft.")
        traces.append(Trace(f"the teacher's trace {number + 1}", messages))
    return traces


def batches(stage: SFT, traces: Sequence[Trace], chat: Chat, context: int) -> list[list[Row]]:
    """One batch a step. Traces that the steps never reach are checked too."""
    distinct = {trace.origin: trace for trace in traces}
    rows = {origin: trace_rows(trace, chat, context) for origin, trace in distinct.items()}
    ordered = (rows[trace.origin] for trace in traces)
    return [
        [row for own in itertools.islice(ordered, stage.batch_size) for row in own]
        for _ in range(stage.steps)
    ]


def trace_rows(trace: Trace, chat: Chat, context: int) -> list[Row]:
    """A row for each answer, with exactly the prompt that a rollout would have."""
    if isinstance(trace.content, str):
        rows = list(_rendered_rows(trace.origin, trace.content, chat))
    else:
        rows = [
            Row(chat.prompt_ids(trace.content[:index]), chat.answer_ids(message["content"]))
            for index, message in enumerate(trace.content)
            if message["role"] == "assistant" and index >= trace.context_messages
        ]
    if (longest := max(len(row.ids) for row in rows)) > context:
        raise BadInput(
            f"{trace.origin} has {longest} tokens, and context is {context}. "
            "Shorten it or raise context."
        )
    return rows


def _rendered_rows(origin: str, text: str, chat: Chat) -> Iterator[Row]:
    header = chat.answer_header()
    if not header or header not in text:
        raise BadInput(
            f"{origin}: its text lacks {header!r}, which starts an answer for this model. "
            'Render it with this model\'s chat template, or give "messages".'
        )
    prompt, *turns = text.split(header)
    for turn in turns:
        answer = turn.partition(chat.end_token)[0]
        if not answer.strip():
            raise BadInput(f"{origin}: an answer is empty. Write it or remove the line.")
        yield Row(chat.encode(prompt + header), chat.answer_ids(answer))
        prompt += header + turn


def read_traces(path: Path) -> list[Trace]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Pass a part of it.")
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BadInput(f"The traces in {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from error
    # Not `splitlines`, which also breaks at characters that JSON allows inside a string.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    traces = [
        _parse(f"{path}, line {number}", content)
        for number, line in enumerate(lines, start=1)
        if (content := line.lstrip("\ufeff").strip())
    ]
    if not traces:
        raise BadInput(f"{path} is empty. {_SHAPES}")
    return traces


def _parse(origin: str, line: str) -> Trace:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()  # half a surrogate pair cannot be tokenized
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it cannot be decoded")
        raise BadInput(f"{origin}: not JSON ({cause}). Write one object on each line.") from error
    match record:
        case {"messages": list(messages)}:
            return _conversation(origin, [], messages)
        case {"prompt": str() | list() as prompt, "completion": str() | list() as completion}:
            return _conversation(origin, _listed(prompt, "user"), _listed(completion, "assistant"))
        case {"text": str(text)}:
            return Trace(origin, text)
    raise BadInput(f"{origin}: not a trace. {_SHAPES}")


def _listed(part: str | list[Any], role: str) -> list[Any]:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def _conversation(origin: str, prompt: list[Any], rest: list[Any]) -> Trace:
    messages = []
    for message in prompt + rest:
        match message:
            case {"role": str(role), "content": str(content)} if role.lower() in _ROLES:
                messages.append({"role": role.lower(), "content": content})
            case _:
                raise BadInput(
                    f'{origin}: each message needs a "role" ({", ".join(_ROLES)}) '
                    'and text as its "content".'
                )
    answers = [each["content"] for each in messages[len(prompt) :] if each["role"] == "assistant"]
    if not answers or not all(map(str.strip, answers)) or messages[0]["role"] == "assistant":
        raise BadInput(
            f"{origin}: it needs a prompt, then an assistant's answer that is not empty."
        )
    return Trace(origin, messages, len(prompt))
