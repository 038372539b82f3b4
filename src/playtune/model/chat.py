"""The one place where messages become token ids, for SFT, rollouts and evaluation alike."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from playtune.errors import BadInput
from playtune.games.types import Messages
from playtune.model.rows import Ids

TEMPLATE_OPTIONS = {
    "enable_thinking": False,  # hybrid Qwen3 would spend the whole answer in <think>
    # Some templates print today's date, and a run resumed tomorrow would have other prompts.
    "strftime_now": datetime(2025, 1, 1).strftime,
}


class Chat:
    def __init__(self, tokenizer: Any, other_stop_ids: int | Sequence[int] | None = None) -> None:
        if not tokenizer.chat_template or tokenizer.eos_token_id is None:
            raise BadInput(
                f"{tokenizer.name_or_path} has no chat template or no end token. "
                "Pass an instruct model to --model."
            )
        self.tokenizer = tokenizer
        others = [other_stop_ids] if isinstance(other_stop_ids, int) else other_stop_ids or []
        self.stop_ids = frozenset({tokenizer.eos_token_id, *others})
        self.end_token = self._end_token()

    @cached_property
    def vocabulary(self) -> str:
        """A fingerprint of which token has which id."""
        tokens = sorted(self.tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()

    @cached_property
    def sample_prompt(self) -> str:
        """Tells chat templates apart."""
        return self.render([{"role": "user", "content": "?"}], add_generation_prompt=True)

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
        question = [{"role": "user", "content": "?"}]
        closed = self.render(question, add_generation_prompt=False)
        return self.render(question, add_generation_prompt=True).removeprefix(closed)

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
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **TEMPLATE_OPTIONS,
            )
        )
