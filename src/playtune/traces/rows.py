"""A trace's answers as rows, each with exactly the prompt that a rollout would have."""

import re
from collections.abc import Iterator

from jinja2 import TemplateError

from playtune.errors import BadInput
from playtune.games.types import Messages
from playtune.model.chat import Chat
from playtune.model.rows import Row
from playtune.traces.forms import Trace

# What the templates of ChatML, Llama, Phi, Mistral, Gemma and DeepSeek put around a turn.
_MARKER = re.compile(
    r"<\|(?:im_start|im_end|im_sep|start_header_id|eot_id|system|user|assistant|end)\|>"
    r"|\[/?INST\]|<(?:start|end)_of_turn>|<\uff5c(?:User|Assistant)\uff5c>"
)
_LEFTOVER = re.compile(r"\A\s*<think>\s*</think>|(?:</s>|<\|endoftext\|>|<eos>)\s*\Z")
_FIX = 'Give "messages" without markers, or render it with this model\'s chat template.'


def trace_rows(trace: Trace, chat: Chat, context: int) -> list[Row]:
    content = trace.content
    if not isinstance(content, str) and _is_rendered_prompt(content, chat):
        content = content[0]["content"] + content[1]["content"]
    try:
        if isinstance(content, str):
            rows = list(_rendered_rows(trace.origin, content, chat))
        else:
            rows = list(_conversation_rows(trace, content, chat))
    except TemplateError as error:
        raise BadInput(f"{trace.origin}: this model's chat template refuses it: {error}") from None
    if (longest := max(len(row.ids) for row in rows)) > context:
        raise BadInput(
            f"{trace.origin} has {longest} tokens, and context is {context}. "
            "Shorten it or raise context."
        )
    return rows


def _is_rendered_prompt(messages: Messages, chat: Chat) -> bool:
    """As in TRL's plain prompt and completion, to which it applies no template."""
    header = chat.answer_header() if _MARKER.search(messages[0]["content"]) else ""
    return len(messages) == 2 and bool(header) and messages[0]["content"].endswith(header)


def _conversation_rows(trace: Trace, messages: Messages, chat: Chat) -> Iterator[Row]:
    messages = [each | {"content": _without_end(each["content"], chat)} for each in messages]
    for index, message in enumerate(messages):
        if marker := _MARKER.search(message["content"]):
            raise BadInput(
                f"{trace.origin}: a message holds the template marker {marker[0]}. {_FIX}"
            )
        if message["role"] == "assistant" and index not in trace.untaught:
            yield Row(
                chat.prompt_ids(messages[:index]), _answer(trace.origin, message["content"], chat)
            )


def _without_end(text: str, chat: Chat) -> str:
    """Scripts that prepare data often append the end token, which we add ourselves."""
    before, end, after = text.rpartition(chat.end_token)
    return before if end and not after.strip() else text


def _rendered_rows(origin: str, text: str, chat: Chat) -> Iterator[Row]:
    header, examples = chat.answer_header(), chat.rendered_examples()
    for marker in _MARKER.findall(text):
        if not any(marker in example for example in examples):
            raise BadInput(
                f"{origin}: its text has {marker}, from another model's template. {_FIX}"
            )
    if not header or header not in text:
        raise BadInput(f"{origin}: its text lacks {header!r}, which starts an answer. {_FIX}")
    # Only up to the first message or line break, since some templates go on with today's date.
    openings = tuple(re.split("[\n?]", example)[0] for example in examples)
    if not text.startswith(openings):
        raise BadInput(f"{origin}: its text does not start with {openings[0]!r}. {_FIX}")
    # Hybrid Qwen3 writes its empty <think> block before the last answer only.
    if text.count("".join(header.partition("\n")[:2])) > text.count(header):
        raise BadInput(f"{origin}: only some of its answers start with {header!r}. {_FIX}")
    prompt, *turns = text.split(header)
    for turn in turns:
        answer, _, after = turn.partition(chat.end_token)
        if _MARKER.search(answer) or (after.strip() and not _MARKER.search(after)):
            raise BadInput(f"{origin}: an answer does not end at {chat.end_token}. {_FIX}")
        yield Row(chat.encode(prompt + header), _answer(origin, answer, chat))
        prompt += header + turn


def _answer(origin: str, text: str, chat: Chat) -> tuple[int, ...]:
    if not text.strip():
        raise BadInput(f"{origin}: an answer is empty. Write it or remove the trace.")
    has_second_block = text.lstrip().startswith("<think>") and "<think>" in chat.answer_header()
    if leftover := "<think>" if has_second_block else "".join(_LEFTOVER.findall(text)):
        raise BadInput(f"{origin}: an answer has {leftover!r}, which a template adds. Remove it.")
    return chat.answer_ids(text)
