"""The model as a player: messages in, turns out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from playtune.errors import BadInput
from playtune.games.loop import Decision
from playtune.games.types import Turn
from playtune.model.chat import Chat
from playtune.model.rows import Answer, Ids, Request


@dataclass(frozen=True)
class ModelPlayer:
    chat: Chat
    sample: Callable[[Sequence[Request]], list[Answer]]
    longest_prompt: int
    greedy_answers: dict[Ids, Answer] | None
    """Where decoding is greedy, a prompt is answered once and remembered here."""

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        requests = [Request(self.chat.prompt_ids(each.messages), each.seed) for each in decisions]
        longest = max(len(request.prompt) for request in requests)
        if longest > self.longest_prompt:
            raise BadInput(
                f"A prompt has {longest} tokens, but context less max_answer_tokens leaves "
                f"{self.longest_prompt}. Raise context."
            )
        answers = self._answers(requests)
        return [
            Turn(
                decision.messages,
                self.chat.answer_text(ids),
                request.prompt,
                ids,
                truncated=ids[-1] not in self.chat.stop_ids,
                sampler_logprobs=logprobs,
            )
            for decision, request, (ids, logprobs) in zip(decisions, requests, answers, strict=True)
        ]

    def _answers(self, requests: list[Request]) -> list[Answer]:
        if (known := self.greedy_answers) is None:
            return self.sample(requests)
        if new := {each.prompt: each for each in requests if each.prompt not in known}:
            known.update(zip(new, self.sample(list(new.values())), strict=True))
        return [known[request.prompt] for request in requests]
