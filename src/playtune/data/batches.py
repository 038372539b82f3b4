"""Builds an SFT stage's batches. Each answer has exactly the prompt that a rollout gives it."""

import itertools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from jinja2 import TemplateError

from playtune.config.settings import SFT
from playtune.data.leaks import Words, leaked_traces
from playtune.data.traces import (
    REASONING,
    Trace,
    parse_trace,
    read_traces,
    with_its_tools,
    without_reasoning,
)
from playtune.games.loop import scripted_demonstration
from playtune.games.tools import TOOLS
from playtune.games.types import Game, Messages, Split
from playtune.models.chat import Chat
from playtune.models.samples import Ids, Sample
from playtune.models.templates import END_OF_THINKING
from playtune.rows.source import Source
from playtune.utils.errors import ConfigError, unknown
from playtune.utils.seeds import derive_seed

MAX_TRACES = 1_000_000
_OPENINGS = 16


def stage_traces(
    stage: SFT,
    source: Source | None,
    game: Game,
    run_seed: int,
    held_out: Callable[[], dict[Words, Split]],
) -> tuple[list[Trace], dict[str, Split]]:
    """Return the stage's traces in training order, and the leaked traces' splits by origin.

    A file's traces are shuffled again for each epoch. Without a file, the game's teacher writes new
    traces. A trace is leaked if it contains a held-out question.
    """
    count, seed = stage.steps * stage.batch_size, derive_seed(run_seed, stage.name)
    if count > MAX_TRACES:
        raise ConfigError(
            f"{stage.name}.steps times batch_size is over {MAX_TRACES:,}. Lower either."
        )
    if stage.teacher and stage.teacher not in game.opponents():
        raise unknown("opponent", stage.teacher, game.opponents())
    if source is not None:
        if stage.teacher:
            raise ConfigError(f"{stage.name} has both traces and a teacher. Remove one of them.")
        traces, rng = read_traces(source), random.Random(seed)
        traces = _with_the_games_tools(traces, game)
        traces = traces if stage.keep_reasoning else list(map(without_reasoning, traces))
        leaked = leaked_traces(traces, held_out())
        traces = [trace for trace in traces if stage.keep_leaked or trace.origin not in leaked]
        if not traces:
            raise ConfigError(
                f"Every trace in {source.name} contains a validation or final question, so the "
                "verdict would prove nothing. Use traces of other questions."
            )
        epochs = range(-(-count // len(traces)))
        return [trace for _ in epochs for trace in rng.sample(traces, len(traces))], leaked
    traces, demonstrate = [], game.demonstration
    if stage.teacher:
        demonstrate = partial(scripted_demonstration, game, teacher=stage.teacher)
    for number in range(count):
        if (messages := demonstrate(seed + number)) is None:
            raise ConfigError("This game has no teacher. Pass --traces FILE or --skip-sft.")
        traces.append(parse_trace(f"the teacher's trace {number + 1}", messages))
    return traces, {}


def _with_the_games_tools(traces: list[Trace], game: Game) -> list[Trace]:
    """Add the game's tools to the traces, if its first matches all offer the same tools."""
    openings = (game.match("train", seed).begin().observations for seed in range(_OPENINGS))
    schemas = {messages[0].get(TOOLS) for opening in openings for messages in opening.values()}
    return [with_its_tools(trace, *schemas) for trace in traces] if len(schemas) == 1 else traces


def batches(stage: SFT, traces: Sequence[Trace], chat: Chat, context: int) -> list[list[Sample]]:
    """Return one batch for each step. Traces that no step reaches are checked too."""
    distinct = {trace.origin: trace for trace in traces}
    samples = {origin: trace_samples(trace, chat, context) for origin, trace in distinct.items()}
    ordered = (samples[trace.origin] for trace in traces)
    return [
        [sample for answers in itertools.islice(ordered, stage.batch_size) for sample in answers]
        for _ in range(stage.steps)
    ]


# The chat templates of ChatML, Llama, Phi, Mistral, Gemma and DeepSeek put these around a turn.
_MARKER = re.compile(
    r"<\|(?:im_start|im_end|im_sep|start_header_id|eot_id|system|user|assistant|end)\|>"
    r"|\[/?INST\]|<(?:start|end)_of_turn>|<\uff5c(?:User|Assistant)\uff5c>"
)
_LEFTOVER = re.compile(r"\A\s*<think>\s*</think>|(?:</s>|<\|endoftext\|>|<eos>)\s*\Z")
_FIX = 'Give "messages" without markers, or render it with this model\'s chat template.'


def trace_samples(trace: Trace, chat: Chat, context: int) -> list[Sample]:
    """Tokenise a trace into one sample for each answer that gets loss."""
    content = trace.content
    if not isinstance(content, str) and _is_rendered_prompt(content, chat):
        prompt, answer = content
        content = prompt["content"] + chat.as_sampled(answer["content"], answer.get(REASONING, ""))
    try:
        if isinstance(content, str):
            samples = list(_rendered_samples(trace.origin, content, chat))
        else:
            samples = list(_conversation_samples(trace, content, chat))
    except TemplateError as error:
        raise ConfigError(
            f"{trace.origin}: this model's chat template rejects it: {error}"
        ) from None
    if (longest := max(len(sample.ids) for sample in samples)) > context:
        raise ConfigError(
            f"{trace.origin} has {longest} tokens, and context is {context}. "
            "Shorten it or raise context."
        )
    return samples


def _is_rendered_prompt(messages: Messages, chat: Chat) -> bool:
    """Tell whether the messages are a prompt and a completion with the template already applied.

    TRL applies no chat template to a plain-text prompt and completion, so such data may include it.
    """
    prompt = messages[0]["content"]
    header = chat.answer_header() if _MARKER.search(prompt) or chat.is_rendered(prompt) else ""
    return len(messages) == 2 and bool(header) and prompt.endswith(header)


def _conversation_samples(trace: Trace, messages: Messages, chat: Chat) -> Iterator[Sample]:
    messages = [turn | {"content": _without_end(turn["content"], chat)} for turn in messages]
    for index, message in enumerate(messages):
        reasoning = message.pop(REASONING, "")
        if marker := _MARKER.search(message["content"] + reasoning):
            raise ConfigError(
                f"{trace.origin}: a message contains the template marker {marker[0]}. {_FIX}"
            )
        if chat.is_rendered(message["content"]):
            raise ConfigError(
                f"{trace.origin}: a message already has a chat template applied. {_FIX}"
            )
        if message["role"] == "assistant" and index not in trace.untaught:
            answer = chat.as_sampled(message["content"], reasoning)
            yield Sample(chat.prompt_ids(messages[:index]), _answer(trace.origin, answer, chat))
            # A game gets only the text after the reasoning, so later prompts omit it too.
            message["content"] = chat.conclusion(answer) or answer
        elif reasoning and not chat.thinking:
            message["content"] = chat.as_sampled(message["content"], reasoning)


def _without_end(text: str, chat: Chat) -> str:
    """Remove a trailing end token. Data scripts often append one, and playtune adds its own."""
    before, end, after = text.rpartition(chat.end_token)
    return before if end and not after.strip() else text


def _rendered_samples(origin: str, text: str, chat: Chat) -> Iterator[Sample]:
    header, examples = chat.answer_header(), chat.rendered_examples()
    for marker in _MARKER.findall(text):
        if not any(marker in example for example in examples):
            raise ConfigError(
                f"{origin}: its text has {marker}, from another model's template. {_FIX}"
            )
    if not header or header not in text:
        raise ConfigError(f"{origin}: its text lacks {header!r}, which starts an answer. {_FIX}")
    if not text.startswith(starts := chat.text_starts):
        raise ConfigError(f"{origin}: its text does not start with {starts[0]!r}. {_FIX}")
    # Hybrid Qwen3 writes its empty <think> block before the last answer only.
    if text.count("".join(header.partition("\n")[:2])) > text.count(header):
        raise ConfigError(f"{origin}: only some of its answers start with {header!r}. {_FIX}")
    prompt, *turns = text.split(header)
    for turn in turns:
        answer, _, after = turn.partition(chat.end_token)
        if _MARKER.search(answer) or (after.strip() and not _MARKER.search(after)):
            raise ConfigError(f"{origin}: an answer does not end at {chat.end_token}. {_FIX}")
        yield Sample(chat.encode(prompt + header), _answer(origin, answer, chat))
        prompt += header + turn


def _answer(origin: str, text: str, chat: Chat) -> tuple[int, ...]:
    if not text.strip():
        raise ConfigError(f"{origin}: an answer is empty. Write it or remove the trace.")
    if chat.conclusion(text) == "":
        raise ConfigError(
            f"{origin}: an answer has nothing after its reasoning. Close the reasoning with "
            f"{END_OF_THINKING}, and write the answer after it."
        )
    has_second_block = text.lstrip().startswith("<think>") and "<think>" in chat.answer_header()
    leftovers = _LEFTOVER.findall(text.removeprefix("<think>") if chat.thinking else text)
    if leftover := "<think>" if has_second_block else "".join(leftovers):
        alternative = ", or pass --set thinking=true" * (has_second_block and not chat.thinking)
        raise ConfigError(
            f"{origin}: an answer has {leftover!r}, which a template adds. Remove it{alternative}."
        )
    return chat.answer_ids(text)


def with_loss_marked(samples: Sequence[Sample], chat: Chat) -> str:
    """Show one trace's samples as text, with [[ and ]] around the tokens that get loss.

    If a sample's prompt does not continue the previous sample, a line of dashes separates them.
    """
    shown = ""
    before: Ids = ()
    for sample in samples:
        if sample.prompt[: len(before)] != before:
            shown, before = f"{shown}\n{'-' * 20}\n", ()
        prompt, answer = map(chat.tokenizer.decode, (sample.prompt[len(before) :], sample.answer))
        shown, before = f"{shown}{prompt}[[{answer}]]", sample.ids
    return shown
