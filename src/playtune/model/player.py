"""The model as a player: messages in, turns out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from playtune.errors import BadInput
from playtune.games.loop import Decision
from playtune.games.types import Messages, Turn
from playtune.model.chat import Chat
from playtune.model.rows import Answer, Ids, Request


@dataclass(frozen=True)
class ModelPlayer:
    chat: Chat
    sample: Callable[[Sequence[Request]], list[Answer]]
    longest_prompt: int
    greedy_answers: dict[Ids, Answer] | None
    """Where decoding is greedy, a prompt is answered once and remembered here."""
    _prompts: dict[str, Ids] = field(default_factory=dict)

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        requests = [Request(self._prompt(each.messages), each.seed) for each in decisions]
        fitting = [i for i, each in enumerate(requests) if self._fits(each.prompt, decisions[i])]
        answers = self._answers([requests[index] for index in fitting]) if fitting else []
        turns: list[Turn | None] = [None] * len(decisions)
        for index, (ids, logprobs) in zip(fitting, answers, strict=True):
            turns[index] = Turn(
                decisions[index].messages,
                self.chat.answer_text(ids),
                requests[index].prompt,
                ids,
                truncated=ids[-1] not in self.chat.stop_ids,
                sampler_logprobs=logprobs,
            )
        return turns

    def _prompt(self, messages: Messages) -> Ids:
        if (key := repr(messages)) not in self._prompts:
            self._prompts[key] = self.chat.prompt_ids(messages)
        return self._prompts[key]

    def _fits(self, prompt: Ids, decision: Decision) -> bool:
        """A match can outgrow the context, but must at least begin within it."""
        has_begun = decision.table is not None and any(decision.table.turns)
        if len(prompt) > self.longest_prompt and not has_begun:
            raise BadInput(
                f"A prompt has {len(prompt)} tokens, but context less max_answer_tokens leaves "
                f"{self.longest_prompt}. Raise context."
            )
        return len(prompt) <= self.longest_prompt

    def _answers(self, requests: list[Request]) -> list[Answer]:
        if (known := self.greedy_answers) is None:
            return self.sample(requests)
        if new := {each.prompt: each for each in requests if each.prompt not in known}:
            known.update(zip(new, self.sample(list(new.values())), strict=True))
        return [known[request.prompt] for request in requests]
