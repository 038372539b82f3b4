"""The model as a player: it renders each decision's messages, and reads what was sampled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from playtune.games.loop import Decision, Exchanging
from playtune.games.types import MOST_TURNS, Messages, Turn
from playtune.models.chat import Chat
from playtune.models.samples import Completion, Ids, Request, Sample
from playtune.utils.errors import ConfigError


@dataclass(frozen=True)
class ModelPlayer(Exchanging):
    chat: Chat
    sample: Callable[[Sequence[Request]], list[Completion]]
    longest_prompt: int
    greedy_answers: dict[Ids, Completion] | None
    """Where decoding is greedy, a prompt is answered once and remembered here."""
    stream: Callable[[Mapping[int, Request]], dict[int, Completion]] | None = None
    """For a sampler that takes further requests while earlier ones are under way."""
    read: Callable[[Sequence[Sample]], list[float]] | None = None
    """It gives the log-probability of each whole answer."""
    _prompts: dict[str, Ids] = field(default_factory=dict)
    _under_way: dict[int, tuple[Decision, Request]] = field(default_factory=dict)

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        requests = self.requests(decisions)
        answers = self._answers(list(requests.values())) if requests else []
        turns: list[Turn | None] = [None] * len(decisions)
        for (index, request), answer in zip(requests.items(), answers, strict=True):
            turns[index] = self._turn(decisions[index], request, answer)
        return turns

    def exchange(self, decisions: Sequence[Decision]) -> list[tuple[Decision, Turn | None]]:
        if not self.stream:
            return list(zip(decisions, self.answer(decisions), strict=True))
        requests = self.requests(decisions)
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

    def finish(self) -> list[tuple[Decision, Turn | None]]:
        """Wait for all answers that are under way."""
        turns = []
        while self._under_way:
            turns += self.exchange([])
        return turns

    def requests(self, decisions: Sequence[Decision]) -> dict[int, Request]:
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
        """A match can outgrow the context, but must at least begin within it.

        A model that stalls would never outgrow it where each observation stands alone.
        """
        if decision.table and len(decision.table.turns[decision.seat]) >= MOST_TURNS:
            return False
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
