"""The model as a player: it renders each decision as a prompt, and samples an answer."""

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
    """A cache of answers by prompt if decoding is greedy, and otherwise None."""
    stream: Callable[[Mapping[int, Request]], dict[int, Completion]] | None = None
    """A sampler that accepts new requests while earlier ones are still running, if there is one."""
    read: Callable[[Sequence[Sample]], list[float]] | None = None
    """A function that returns the log-probability of each whole answer."""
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
            (decision, None) for decision in decisions if id(decision) not in new
        ]
        for key, answer in answers.items():
            decision, request = self._under_way.pop(key)
            turns.append((decision, self._turn(decision, request, answer)))
        return turns

    def finish(self) -> list[tuple[Decision, Turn | None]]:
        """Wait for all the answers that are under way, and return them."""
        turns = []
        while self._under_way:
            turns += self.exchange([])
        return turns

    def requests(self, decisions: Sequence[Decision]) -> dict[int, Request]:
        """Return a request for each decision that fits the context, by the decision's index."""
        requests = [
            Request(self._prompt(decision.messages), decision.seed) for decision in decisions
        ]
        return {
            i: request
            for i, request in enumerate(requests)
            if self._fits(request.prompt, decisions[i])
        }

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
        """Tell whether the match can go on with this prompt.

        A later prompt may outgrow the context, but a first prompt that does so is an error. Turns
        are limited too: if each observation stands alone, prompts do not grow, so a model that
        stalls would play for ever.
        """
        if decision.table and len(decision.table.turns[decision.seat]) >= MOST_TURNS:
            return False
        has_begun = decision.table is not None and any(decision.table.turns)
        if len(prompt) > self.longest_prompt and not has_begun:
            raise ConfigError(
                f"A prompt has {len(prompt)} tokens, but context minus max_answer_tokens leaves "
                f"{self.longest_prompt}. Raise context."
            )
        return len(prompt) <= self.longest_prompt

    def _answers(self, requests: list[Request]) -> list[Completion]:
        if (cached := self.greedy_answers) is None:
            return self.sample(requests)
        if uncached := {
            request.prompt: request for request in requests if request.prompt not in cached
        }:
            cached.update(zip(uncached, self.sample(list(uncached.values())), strict=True))
        return [cached[request.prompt] for request in requests]
