"""Turns messages into token ids with a chat template, and decodes the model's answers.

This is the only place where either happens.
"""

import copy
import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from jinja2 import TemplateError

from playtune.games import tools
from playtune.games.types import Messages, Turn
from playtune.models import templates
from playtune.models.samples import Ids, common_length
from playtune.models.templates import END_OF_THINKING, THINK
from playtune.utils.errors import ConfigError

_QUESTION = [{"role": "user", "content": "?"}]


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        other_stop_ids: int | Sequence[int] | None = None,
        thinking: bool | None = None,
        template: str | None = None,
    ) -> None:
        """Read the chat format from `template`, or else from the tokenizer's template.

        If `thinking` is None, a hybrid model thinks only if its template was written by a run that
        had thinking on.
        """
        if tokenizer.eos_token_id is None:
            raise ConfigError(
                f"{tokenizer.name_or_path} has no end token. Set eos_token in its "
                "tokenizer_config.json, or pass another --model."
            )
        self.tokenizer, model_template = tokenizer, templates.own_template(tokenizer)
        self.template = template or model_template or templates.base_model_template(tokenizer)
        self.is_models_own = self.template == model_template
        thought_before = templates.is_from_a_thinking_run(self.template)
        thinking = thought_before if thinking is None else thinking
        self._served = templates.with_choices(self.template, thinking)
        is_as_published = self.is_models_own and thinking == thought_before
        self.adapter_template = None if is_as_published else self._served
        """The template to save with an adapter, or None if the model's own gives its prompts."""
        try:
            self._read_template(other_stop_ids)
        except (TemplateError, TypeError) as error:
            line = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ConfigError(
                f"The chat template fails on a plain question and answer{line}: {error}\n"
                "Fix the template, or give another with --set chat_template=FILE."
            ) from None
        self.thinking = thinking or self.opens_thinking
        """Whether the model thinks. It must if the template always opens a thinking block."""
        if thinking and not self._can_think():
            raise ConfigError(
                f"The chat template of {tokenizer.name_or_path} has no thinking to turn on. Pass "
                "a --model that thinks, such as unsloth/Qwen3-4B, or leave out thinking=true."
            )

    def _read_template(self, other_stop_ids: int | Sequence[int] | None) -> None:
        """Find out how the template opens an answer and how it ends one."""
        # Render without playtune's preamble first, so that a syntax error reports the line number
        # in the author's file.
        self.tokenizer.apply_chat_template(_QUESTION, chat_template=self.template, tokenize=False)
        question = {"role": "user", "content": "QUESTION"}
        exchange = [question, {"role": "assistant", "content": "ANSWER"}]
        prompt_end = self.render([question], True).rpartition("QUESTION")[2]
        history = self.render([*exchange, *_QUESTION], False)
        before_answer = history.partition("ANSWER")[0].rpartition("QUESTION")[2]
        self._turn_change = prompt_end[: common_length(prompt_end, before_answer)]
        is_extended = prompt_end.startswith(before_answer)
        self.opening = prompt_end.removeprefix(before_answer) if is_extended else ""
        """The start of an answer that the template writes itself, such as an opening tag."""
        self.opens_thinking = prompt_end.rfind(THINK) > prompt_end.rfind(END_OF_THINKING)

        other_stops = [other_stop_ids] if isinstance(other_stop_ids, int) else other_stop_ids or []
        stops = {self.tokenizer.eos_token_id, *other_stops}
        ending = self.encode(self.render(exchange, False).rpartition("ANSWER")[2])
        # A template that is not the model's own may bring its own end token.
        if not self.is_models_own and stops.isdisjoint(ending):
            stops.update(
                [token for token in ending if token in self.tokenizer.added_tokens_decoder][:1]
            )
        self.stop_ids = frozenset(stops)
        last = next((token for token in ending if token in stops), self.tokenizer.eos_token_id)
        self.end_token = str(self.tokenizer.decode([last]))
        """The token that the template ends an answer with. It may not be the tokenizer's EOS."""

    def _can_think(self) -> bool:
        off = Chat(self.tokenizer, thinking=False, template=self.template).answer_header()
        return self.opens_thinking or off != self.answer_header()

    def with_tokenizer(self, tokenizer: Any) -> Self:
        """Return this chat format for another copy of the tokenizer, such as Unsloth's."""
        chat = copy.copy(self)
        chat.tokenizer = tokenizer
        return chat

    def served_template(self, has_tools: bool) -> str:
        """Return the template that gives this chat's prompts without any arguments."""
        if has_tools and not self.knows_tools:
            return templates.with_tools_by_convention(self._served)
        return self._served

    def conclusion(self, text: str) -> str | None:
        """Return the part of a sampled text that follows its reasoning.

        The result is "" if the reasoning is unfinished, and None if thinking is off.
        """
        if not self.thinking:
            return None
        begun = THINK * self.opens_thinking + text
        return begun.rpartition(END_OF_THINKING)[2].partition(THINK)[0].lstrip()

    def as_sampled(self, answer: str, reasoning: str = "") -> str:
        """Return a trace's or a script's answer as the model should write it after the prompt."""
        tag, reasoning = self.opening.strip(), reasoning.strip()
        if tag and THINK not in tag and answer.lstrip().startswith(tag):
            answer = answer.lstrip().removeprefix(tag).removeprefix(self.opening.partition(tag)[2])
        if not self.thinking:
            return f"{reasoning}\n\n{answer}" if reasoning else answer
        if END_OF_THINKING not in answer:
            answer = f"{THINK}\n{reasoning}\n{END_OF_THINKING}\n\n{answer}"
        opened = answer.lstrip().removeprefix(THINK).removeprefix("\n")
        return opened if self.opens_thinking else f"{THINK}\n{opened}"

    def turn(self, messages: Messages, text: str) -> Turn:
        """Return the turn that sampling `text` would give. Use it for text that no model wrote."""
        prompt, answer = self.prompt_ids(messages) if messages else (), self.answer_ids(text)
        logprobs, conclusion = (0.0,) * len(answer), self.conclusion(text)
        return Turn(messages, text, prompt, answer, False, logprobs, conclusion=conclusion)

    def is_rendered(self, text: str) -> bool:
        """Tell whether a message's text has been through this template already."""
        if not (change := self._turn_change.strip()) or change not in text:
            return False
        start = self.tokenizer.bos_token or ""  # a tokenizer adds it, so texts often lack it
        starts = tuple(text_start.removeprefix(start) for text_start in self.text_starts)
        return text.removeprefix(start).startswith(starts)

    @cached_property
    def text_starts(self) -> tuple[str, ...]:
        """The possible starts of a rendered conversation, up to its first message or newline."""
        return tuple(re.split("[\n?]", example)[0] for example in self.rendered_examples())

    @cached_property
    def knows_tools(self) -> bool:
        """Whether the template lists tools, asks for calls in Qwen's form, and shows results."""
        function = {"name": "NAME", "description": "", "parameters": {"properties": {}}}
        exchange = [
            *_QUESTION,
            *({"role": role, "content": role.upper()} for role in ("assistant", "tool")),
        ]
        with suppress(TemplateError, TypeError):
            schemas = [{"type": "function", "function": function}]
            text = self.tokenizer.apply_chat_template(
                exchange, schemas, chat_template=self._served, tokenize=False
            )
            is_json = '"arguments"' in text  # Qwen3.5 uses the same tag, but puts XML inside it.
            return is_json and all(marker in text for marker in ("NAME", tools.OPENING, "TOOL"))
        return False

    @cached_property
    def vocabulary(self) -> str:
        """A hash of the mapping from tokens to ids."""
        tokens = sorted(self.tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()

    @cached_property
    def sample_prompt(self) -> str:
        """A short rendered prompt, which is compared to tell chat templates apart."""
        return self.render(_QUESTION, add_generation_prompt=True)

    def prompt_ids(self, messages: Messages) -> Ids:
        return self.encode(self.render(messages, add_generation_prompt=True))

    def answer_ids(self, text: str) -> Ids:
        """Return the token ids that the model should sample for `text`, with the end token."""
        return self.encode(text + self.end_token)

    def answer_text(self, ids: Ids) -> str:
        """Decode an answer without special tokens, as TRL and vLLM do."""
        return str(
            self.tokenizer.decode([token for token in ids if token not in self._skipped_ids])
        )

    @cached_property
    def _skipped_ids(self) -> frozenset[int]:
        """The special tokens that decoding skips. Reasoning and tool tags stay, to be parsed."""
        tags = (THINK, END_OF_THINKING, tools.OPENING, tools.CLOSING)
        added = self.tokenizer.added_tokens_decoder.items()
        return self.stop_ids | {
            token_id for token_id, token in added if token.special and token.content not in tags
        }

    def up_to_stop(self, ids: Sequence[int]) -> Ids:
        """Drop the padding that follows an answer's end token in a batch."""
        stops = (index for index, token in enumerate(ids) if token in self.stop_ids)
        return tuple(ids[: next(stops, len(ids)) + 1])

    def encode(self, rendered: str) -> Ids:
        # The template has already written any start token, so the tokenizer must not add one.
        return tuple(self.tokenizer.encode(rendered, add_special_tokens=False))

    def answer_header(self) -> str:
        """Return the text that the template puts before an answer."""
        closed = self.render(_QUESTION, add_generation_prompt=False)
        return self.render(_QUESTION, add_generation_prompt=True).removeprefix(closed)

    def rendered_examples(self) -> list[str]:
        """Return short rendered conversations in which every message is `?`.

        The first has no system message. A second one has, if the template allows it.
        """
        exchange = [{"role": role, "content": "?"} for role in ("system", "user", "assistant")]
        examples = [self.render(exchange[1:], add_generation_prompt=False)]
        with suppress(TemplateError):
            examples.append(self.render(exchange, add_generation_prompt=False))
        return examples

    def render(self, messages: Messages, add_generation_prompt: bool) -> str:
        return str(
            self.tokenizer.apply_chat_template(
                **self.template_arguments(messages),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        )

    def template_arguments(self, messages: Messages) -> dict[str, Any]:
        conversation, schemas = tools.apart(messages)
        template = self.served_template(has_tools=bool(schemas))
        return {"conversation": conversation, "tools": schemas, "chat_template": template}
