"""The benchmark's workloads, and a game that plays them with prompts of random words."""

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
    """The number of distinct prompts among the groups."""
    prompt_tokens: int
    common_tokens: int
    """The length of the prefix that all prompts share. At 0, they share only template tokens."""
    answer_tokens: int
    turns: int = 1
    """The number of turns. Each later turn adds the last answer and `REPLY` to the prompt."""

    @property
    def rollouts(self) -> int:
        return self.groups * self.group_size

    @property
    def tokens_generated(self) -> int:
        return self.rollouts * self.turns * self.answer_tokens

    def quarter(self) -> "Workload":
        """Return a workload with a quarter of the rollouts and half of the turns.

        Its rollouts share fewer tokens, so playtune's speedup is smaller.
        """
        groups, prompts = max(self.groups // 4, 1), max(self.prompts // 4, 1)
        size, turns = self.rollouts // 4 // groups, max(self.turns // 2, 1)
        return replace(self, groups=groups, group_size=size, prompts=prompts, turns=turns)

    def times(self, factor: int) -> "Workload":
        return replace(self, groups=factor * self.groups, prompts=factor * self.prompts)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("portfolio", 4, 8, 4, prompt_tokens=500, common_tokens=400, answer_tokens=48),
        Workload("matrix", 8, 8, 5, prompt_tokens=150, common_tokens=0, answer_tokens=1),
        Workload("unshared", 8, 2, 8, prompt_tokens=64, common_tokens=0, answer_tokens=64),
        Workload("conversation", 2, 8, 2, 500, common_tokens=400, answer_tokens=8, turns=10),
    )
}


def group_prompts(workload: Workload, chat: Chat) -> list[Messages]:
    """Return a prompt for each group, which has exactly `prompt_tokens` tokens in the template."""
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
    # The words go in the system message. Otherwise a template could add its default one, which all
    # prompts would share.
    text = " ".join(["the", *words])
    return [{"role": "system", "content": text}, {"role": "user", "content": "Go on."}]


def reward_of(answer_ids: Sequence[int]) -> float:
    """Return a reward that differs between answers, so that every row has an advantage."""
    return zlib.crc32(str(list(answer_ids)).encode()) / 2**32


def reply_ids(chat: Chat, reply: dict[str, str] = REPLY) -> Ids:
    """Return the tokens between one answer and the next. The first is the answer's end token."""
    answered = [*_messages([]), {"role": "assistant", "content": "ANSWER"}, reply]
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
