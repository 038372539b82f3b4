"""The one place where messages become token ids, and the model as a player that uses it."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from playtune.games import tools
from playtune.games.loop import Decision, Exchanging
from playtune.games.types import Messages, Turn
from playtune.models.samples import Completion, Ids, Request
from playtune.utils.errors import ConfigError

THINK, END_OF_THINKING = "<think>", "</think>"
# Some templates print today's date, and a run resumed tomorrow would have other prompts.
_TODAY = datetime(2025, 1, 1).strftime
_QUESTION = [{"role": "user", "content": "?"}]
_THINKING_OFF = (
    "{%- if enable_thinking is not defined %}{%- set enable_thinking = false %}{%- endif -%}"
)


def template_as_trained(template: Any, thinking: bool) -> Any:
    """Hybrid Qwen3 thinks unless told not to, and a model should be served as it was trained."""
    if not isinstance(template, str) or "enable_thinking" not in template:
        return template
    return _THINKING_OFF * (not thinking) + template.removeprefix(_THINKING_OFF)


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        other_stop_ids: int | Sequence[int] | None = None,
        thinking: bool = False,
    ) -> None:
        if not tokenizer.chat_template or tokenizer.eos_token_id is None:
            raise ConfigError(
                f"{tokenizer.name_or_path} has no chat template or no end token. "
                "Pass an instruct model to --model."
            )
        self.tokenizer, self.thinking = tokenizer, thinking
        others = [other_stop_ids] if isinstance(other_stop_ids, int) else other_stop_ids or []
        self.stop_ids = frozenset({tokenizer.eos_token_id, *others})
        self.end_token = self._end_token()
        if thinking and not self._can_think():
            raise ConfigError(
                f"The chat template of {tokenizer.name_or_path} has no thinking to turn on. Pass "
                "a --model that thinks, such as unsloth/Qwen3-4B, or leave out thinking=true."
            )

    def _can_think(self) -> bool:
        off = Chat(self.tokenizer).answer_header()
        return self.opens_thinking or off != self.answer_header()

    @cached_property
    def opens_thinking(self) -> bool:
        """Whether the template writes the first tag itself."""
        return self.answer_header().rstrip().endswith(THINK)

    def conclusion(self, text: str) -> str | None:
        """What follows the reasoning. Reasoning that never ends has none."""
        if not self.thinking:
            return None
        begun = THINK * self.opens_thinking + text
        return begun.rpartition(END_OF_THINKING)[2].partition(THINK)[0].lstrip()

    def with_reasoning(self, answer: str, reasoning: str) -> str:
        """As the model should write it, if it thinks."""
        if not self.thinking:
            return answer
        if END_OF_THINKING not in answer:
            answer = f"{THINK}\n{reasoning.strip()}\n{END_OF_THINKING}\n\n{answer}"
        opened = answer.lstrip().removeprefix(THINK).removeprefix("\n")
        return opened if self.opens_thinking else f"{THINK}\n{opened}"

    @cached_property
    def knows_tools(self) -> bool:
        """Whether the template lists tools, asks for calls in Qwen's form, and shows results."""
        function = {"name": "NAME", "description": "", "parameters": {"properties": {}}}
        exchange = [*_QUESTION, *({"role": e, "content": e.upper()} for e in ("assistant", "tool"))]
        with suppress(TemplateError, TypeError):
            text = self.tokenizer.apply_chat_template(
                exchange, [{"type": "function", "function": function}], tokenize=False
            )
            is_json = '"arguments"' in text  # Qwen3.5 has the same tag around XML
            return is_json and all(each in text for each in ("NAME", tools.OPENING, "TOOL"))
        return False

    @cached_property
    def vocabulary(self) -> str:
        """A fingerprint of which token has which id."""
        tokens = sorted(self.tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()

    @cached_property
    def sample_prompt(self) -> str:
        """Tells chat templates apart."""
        return self.render(_QUESTION, add_generation_prompt=True)

    def prompt_ids(self, messages: Messages) -> Ids:
        return self.encode(self.render(messages, add_generation_prompt=True))

    def answer_ids(self, text: str) -> Ids:
        """A written answer as the model should sample it, with its end token."""
        return self.encode(text + self.end_token)

    def answer_text(self, ids: Ids) -> str:
        ended = bool(ids) and ids[-1] in self.stop_ids
        return str(self.tokenizer.decode(list(ids[:-1] if ended else ids)))

    def encode(self, rendered: str) -> Ids:
        # The template has written any start token already.
        return tuple(self.tokenizer.encode(rendered, add_special_tokens=False))

    def answer_header(self) -> str:
        """What the template puts before an answer."""
        closed = self.render(_QUESTION, add_generation_prompt=False)
        return self.render(_QUESTION, add_generation_prompt=True).removeprefix(closed)

    def rendered_examples(self) -> list[str]:
        """An exchange whose messages are `?`, without a system message and, if allowed, with."""
        exchange = [{"role": role, "content": "?"} for role in ("system", "user", "assistant")]
        examples = [self.render(exchange[1:], add_generation_prompt=False)]
        with suppress(TemplateError):
            examples.append(self.render(exchange, add_generation_prompt=False))
        return examples

    def _end_token(self) -> str:
        """What the template closes an answer with, which is not always the tokenizer's EOS."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
        ending = self.render(exchange, add_generation_prompt=False).rpartition("ANSWER")[2]
        stops = [token for token in self.encode(ending) if token in self.stop_ids]
        return str(self.tokenizer.decode(stops[:1] or [self.tokenizer.eos_token_id]))

    def render(self, messages: Messages, add_generation_prompt: bool) -> str:
        return str(
            self.tokenizer.apply_chat_template(
                **self.template_arguments(messages),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        )

    def template_arguments(self, messages: Messages) -> dict[str, Any]:
        options = {"enable_thinking": self.thinking, "strftime_now": _TODAY}
        if not (described := tools.described_in(messages)):
            return {"conversation": messages, **options}
        if self.knows_tools:
            return {"conversation": messages, "tools": described, **options}
        return {"conversation": tools.by_convention(messages), **options}


@dataclass(frozen=True)
class ModelPlayer(Exchanging):
    chat: Chat
    sample: Callable[[Sequence[Request]], list[Completion]]
    longest_prompt: int
    greedy_answers: dict[Ids, Completion] | None
    """Where decoding is greedy, a prompt is answered once and remembered here."""
    stream: Callable[[Mapping[int, Request]], dict[int, Completion]] | None = None
    """For a sampler that takes further requests while earlier ones are under way."""
    _prompts: dict[str, Ids] = field(default_factory=dict)
    _under_way: dict[int, tuple[Decision, Request]] = field(default_factory=dict)

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        requests = self._requests(decisions)
        answers = self._answers(list(requests.values())) if requests else []
        turns: list[Turn | None] = [None] * len(decisions)
        for (index, request), answer in zip(requests.items(), answers, strict=True):
            turns[index] = self._turn(decisions[index], request, answer)
        return turns

    def exchange(self, decisions: Sequence[Decision]) -> list[tuple[Decision, Turn | None]]:
        if not self.stream:
            return list(zip(decisions, self.answer(decisions), strict=True))
        requests = self._requests(decisions)
        new = {id(decisions[i]): (decisions[i], request) for i, request in requests.items()}
        self._under_way.update(new)
        answers = self.stream({key: request for key, (_, request) in new.items()})
        turns: list[tuple[Decision, Turn | None]] = [
            (e, None) for e in decisions if id(e) not in new
        ]
        for key, answer in answers.items():
            decision, request = self._under_way.pop(key)
            turns.append((decision, self._turn(decision, request, answer)))
        return turns

    def _requests(self, decisions: Sequence[Decision]) -> dict[int, Request]:
        """By the index of each decision that fits the context."""
        requests = [Request(self._prompt(each.messages), each.seed) for each in decisions]
        return {i: each for i, each in enumerate(requests) if self._fits(each.prompt, decisions[i])}

    def _turn(self, decision: Decision, request: Request, answer: Completion) -> Turn:
        return Turn(
            decision.messages,
            text := self.chat.answer_text(answer.ids),
            request.prompt,
            answer.ids,
            truncated=answer.ids[-1] not in self.chat.stop_ids,
            sampler_logprobs=answer.logprobs,
            conclusion=self.chat.conclusion(text),
        )

    def _prompt(self, messages: Messages) -> Ids:
        if (key := repr(messages)) not in self._prompts:
            self._prompts[key] = self.chat.prompt_ids(messages)
        return self._prompts[key]

    def _fits(self, prompt: Ids, decision: Decision) -> bool:
        """A match can outgrow the context, but must at least begin within it."""
        has_begun = decision.table is not None and any(decision.table.turns)
        if len(prompt) > self.longest_prompt and not has_begun:
            raise ConfigError(
                f"A prompt has {len(prompt)} tokens, but context less max_answer_tokens leaves "
                f"{self.longest_prompt}. Raise context."
            )
        return len(prompt) <= self.longest_prompt

    def _answers(self, requests: list[Request]) -> list[Completion]:
        if (known := self.greedy_answers) is None:
            return self.sample(requests)
        if new := {each.prompt: each for each in requests if each.prompt not in known}:
            known.update(zip(new, self.sample(list(new.values())), strict=True))
        return [known[request.prompt] for request in requests]
