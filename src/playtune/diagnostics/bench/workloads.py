"""The shapes of the benchmark's steps, as a game whose prompts are random words."""

import random
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from playtune.games.types import Game, Match, Messages, Outcome, Split, Step
from playtune.models.chat import Chat
from playtune.models.samples import Ids, common_length
from playtune.utils.errors import ConfigError

WORDS = (
    "the of and to in is that for it as with was on be by at this have from or one had not but "
    "what all were when we there can an your which their said if do will each about how up out"
)
REPLY = {"role": "user", "content": "and what do we do about that"}


@dataclass(frozen=True)
class Workload:
    name: str
    groups: int
    group_size: int
    prompts: int
    """How many of the groups' prompts are distinct."""
    prompt_tokens: int
    common_tokens: int
    """At the start of every prompt. With none, they still share the template's first few."""
    answer_tokens: int
    turns: int = 1
    """Each after the first adds the last answer, and `REPLY`."""

    @property
    def rollouts(self) -> int:
        return self.groups * self.group_size

    @property
    def tokens_generated(self) -> int:
        return self.rollouts * self.turns * self.answer_tokens

    def quarter(self) -> "Workload":
        """Of the rollouts, and half the turns. Less is shared, so the gain is smaller."""
        groups, prompts = max(self.groups // 4, 1), max(self.prompts // 4, 1)
        size, turns = self.rollouts // 4 // groups, max(self.turns // 2, 1)
        return replace(self, groups=groups, group_size=size, prompts=prompts, turns=turns)

    def times(self, factor: int) -> "Workload":
        return replace(self, groups=factor * self.groups, prompts=factor * self.prompts)


WORKLOADS = {
    each.name: each
    for each in (
        Workload("portfolio", 4, 8, 4, prompt_tokens=500, common_tokens=400, answer_tokens=48),
        Workload("matrix", 8, 8, 5, prompt_tokens=150, common_tokens=0, answer_tokens=1),
        Workload("unshared", 8, 2, 8, prompt_tokens=64, common_tokens=0, answer_tokens=64),
        Workload("conversation", 2, 8, 2, 500, common_tokens=400, answer_tokens=8, turns=10),
    )
}


def group_prompts(workload: Workload, chat: Chat) -> list[Messages]:
    """One for each group, with exactly the workload's tokens once the template is applied."""
    words = [
        word
        for word in WORDS.split()
        if len(chat.encode(f"the {word}")) == 1 + len(chat.encode("the"))
    ]
    if len(words) < 2:
        raise ConfigError(
            "This model's tokenizer splits common English words. Pass another --model."
        )
    first, second = (chat.prompt_ids(_messages([word])) for word in words[:2])
    header = common_length(first, second)
    rng = random.Random(0)
    common = rng.choices(words, k=max(workload.common_tokens - header, 0))
    free = workload.prompt_tokens - len(first) - len(common)
    if free < 0:
        raise ConfigError(
            "This model's chat template is longer than the prompts. Pass another --model."
        )
    distinct = [
        _messages([*common, words[number % len(words)], *rng.choices(words, k=free)])
        for number in range(workload.prompts)
    ]
    return [distinct[group % len(distinct)] for group in range(workload.groups)]


def _messages(words: Sequence[str]) -> Messages:
    # As the system message, or a template's default one would be common to all prompts.
    text = " ".join(["the", *words])
    return [{"role": "system", "content": text}, {"role": "user", "content": "Go on."}]


def reward_of(answer_ids: Sequence[int]) -> float:
    """Differs between answers, so that no row is idle."""
    return zlib.crc32(str(list(answer_ids)).encode()) / 2**32


def reply_ids(chat: Chat) -> Ids:
    """All that stands between one answer and the next."""
    answered = [*_messages([]), {"role": "assistant", "content": "ANSWER"}, REPLY]
    return chat.encode(chat.render(answered, add_generation_prompt=True).partition("ANSWER")[2])


class PromptGame(Game):
    prompts: list[Messages]
    turns: int = 1

    def match(self, split: Split, seed: int) -> Match:
        return _Conversation(self.prompts[seed % len(self.prompts)], self.turns)


@dataclass
class _Conversation(Match):
    messages: Messages
    turns_left: int

    def begin(self) -> Step:
        return Step(observations={0: self.messages})

    def step(self, moves: Mapping[int, str]) -> Step:
        self.turns_left -= 1
        if not self.turns_left:
            return Step(outcomes={0: Outcome(score=0.0)})
        self.messages = [*self.messages, {"role": "assistant", "content": moves[0]}, REPLY]
        return self.begin()
