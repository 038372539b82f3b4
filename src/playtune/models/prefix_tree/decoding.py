"""Sampling on a CPU. Each prefix is read once, and answers are decoded once while they agree."""

import math
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

from playtune.models.prefix_tree.activations import Activations
from playtune.models.prefix_tree.cache import DecodingBatch, PromptCache
from playtune.models.prefix_tree.head import Pass
from playtune.models.prefix_tree.network import Network
from playtune.models.prefix_tree.tree import plan_whole_trees
from playtune.models.samples import Completion, Ids, Request, Sample, common_length
from playtune.utils.errors import TrainingStopped

_WAVE_REQUESTS = 64  # more at once are hardly faster
_WAVE_ANSWER_TOKENS = 1024  # short answers mostly agree, so a wave can take more of them
_REMEMBERED_TOKENS, _MEMO_SIZE = 4, 256

_TOKENS_A_PAGE = 512


@dataclass(frozen=True)
class NextToken:
    """Draws a page of the vocabulary and then a token on it, each by its probability.

    That is the same distribution as a plain draw, without a running sum over the whole vocabulary.
    """

    probs: torch.Tensor
    page_sums: list[float]
    """Running."""
    favourite: int | None
    """Where decoding is greedy."""
    _token_sums: dict[int, list[float]] = field(default_factory=dict)

    def draw(self, rng: random.Random) -> tuple[int, float]:
        """A token and its log-probability."""
        if not math.isfinite(total := self.page_sums[-1]):
            raise TrainingStopped(
                "The model's outputs are no longer finite. Lower the learning rate."
            )
        if (token := self.favourite) is None:
            first = _choose(rng, self.page_sums) * _TOKENS_A_PAGE
            if first not in self._token_sums:
                page = self.probs[first : first + _TOKENS_A_PAGE].tolist()
                self._token_sums[first] = list(accumulate(page))
            token = first + _choose(rng, self._token_sums[first])
        return token, math.log(float(self.probs[token]) / total)

    def alone(self) -> "NextToken":
        """Without a hold on the other lanes' probabilities."""
        return replace(self, probs=self.probs.clone())


@dataclass(frozen=True)
class Decoding:
    temperature: float
    """0 is greedy."""
    max_tokens: int
    stop_ids: Collection[int]

    def has_ended(self, ids: list[int]) -> bool:
        return ids[-1] in self.stop_ids or len(ids) == self.max_tokens


@dataclass
class _Draft:
    rng: random.Random
    """Its own, so that an answer does not depend on its neighbours."""
    prompt: Ids
    lane: int = 0
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def extend(self, probs: NextToken) -> None:
        token, logprob = probs.draw(self.rng)
        self.ids.append(token)
        self.logprobs.append(logprob)

    def answer(self) -> Completion:
        return Completion(tuple(self.ids), tuple(self.logprobs))


class Decoder:
    """For one set of weights, since it keeps what they have read and predicted."""

    @torch.inference_mode()
    def __init__(self, network: Network, token_budget: int, activations: Activations) -> None:
        self.cache, self._budget = PromptCache(network, activations), token_budget
        self._memo: dict[tuple[Ids, Ids, float], NextToken] = {}
        """By prompt, start of an answer and temperature."""
        self._is_first_turn = True

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request], how: Decoding) -> list[Completion]:
        answers = [self._recall(request, how) for request in requests]
        rest = {index: requests[index].prompt for index, each in enumerate(answers) if not each}
        for wave in _waves(rest, how.max_tokens, self.cache.room // 2):
            # Most games have one turn, and would fill the cache for nothing.
            if self._is_first_turn or len(self.cache) > self.cache.room:
                self.cache.keep_only({rest[index]: None for index in wave})
            decoded = self._decode([requests[index] for index in wave], how)
            for index, answer in zip(wave, decoded, strict=True):
                answers[index] = answer
        self._is_first_turn = False
        return [each for each in answers if each]

    @torch.inference_mode()
    def read(self, samples: Sequence[Sample], temperature: float) -> dict[int, torch.Tensor]:
        """Return the log-probabilities of given answers, by the index of their sample."""
        found: dict[int, torch.Tensor] = {}
        for wave in plan_whole_trees(samples, self.cache.room // 2):
            own = [samples[index] for index in wave]
            if len(self.cache) > self.cache.room:
                self.cache.keep_only({each.prompt: None for each in own})
            starts = [e.prompt + e.answer[:n] for e in own for n in range(len(e.answer))]
            rows = {start: row for row, start in enumerate(sorted(set(starts)))}
            _, states = self.cache.read(list(rows), self._budget)
            scored = Pass(wave, states, torch.tensor([rows[start] for start in starts]))
            found |= scored.logprobs(self.cache.network.head, samples, temperature)
        return found

    def _recall(self, request: Request, how: Decoding) -> Completion | None:
        """A game's later turns often ask what an earlier one did. The seed still decides."""
        if (request.prompt, (), how.temperature) not in self._memo:
            return None
        draft = _Draft(random.Random(request.seed), request.prompt)
        while probs := self._memo.get((request.prompt, tuple(draft.ids), how.temperature)):
            draft.extend(probs)
            if how.has_ended(draft.ids):
                return draft.answer()
        return None

    def _decode(self, requests: Sequence[Request], how: Decoding) -> list[Completion]:
        counts = Counter(request.prompt for request in requests)
        paths, hidden = self.cache.read(list(counts), self._budget)
        lane_of = {prompt: lane for lane, prompt in enumerate(counts)}
        drafts = [_Draft(random.Random(e.seed), e.prompt, lane_of[e.prompt]) for e in requests]
        running, lanes = drafts, None
        while running := self._extend(running, hidden, how):
            lanes = lanes or DecodingBatch(self.cache, paths, counts, how.max_tokens - 1)
            steps = sorted({(draft.lane, draft.ids[-1]) for draft in running})
            places, hidden = lanes.advance(steps)
            new_lanes = dict(zip(steps, places, strict=True))
            for draft in running:
                draft.lane = new_lanes[draft.lane, draft.ids[-1]]
        return [draft.answer() for draft in drafts]

    def _extend(self, drafts: list[_Draft], hidden: torch.Tensor, how: Decoding) -> list[_Draft]:
        """By a token. Returns those that go on."""
        by_lane = next_tokens(self.cache.network.logits(hidden).float(), how.temperature)
        for draft in drafts:
            if len(draft.ids) < _REMEMBERED_TOKENS and len(self._memo) < _MEMO_SIZE:
                key = draft.prompt, tuple(draft.ids), how.temperature
                self._memo[key] = self._memo.get(key) or by_lane[draft.lane].alone()
            draft.extend(by_lane[draft.lane])
        return [draft for draft in drafts if not how.has_ended(draft.ids)]


def _waves(prompts: dict[int, Ids], max_tokens: int, room: int) -> Iterator[list[int]]:
    """Indices in the order of their prompts, in batches of about `room` prompt tokens."""
    wave: list[int] = []
    size, most = 0, max(_WAVE_REQUESTS, _WAVE_ANSWER_TOKENS // max_tokens)
    for index in sorted(prompts, key=prompts.__getitem__):
        if wave:
            size += len(prompts[index]) - common_length(prompts[wave[-1]], prompts[index])
        if len(wave) == most or size > room:
            yield wave
            wave, size = [], 0
        wave.append(index)
    if wave:
        yield wave


def next_tokens(logits: torch.Tensor, temperature: float) -> list[NextToken]:
    """One for each row of the logits, which it overwrites."""
    probs = (logits if temperature in (0, 1) else logits.div_(temperature)).softmax(dim=1)
    whole = probs.shape[1] // _TOKENS_A_PAGE * _TOKENS_A_PAGE
    full_pages = probs[:, :whole].view(len(probs), whole // _TOKENS_A_PAGE, _TOKENS_A_PAGE)
    pages = torch.cat([full_pages.sum(dim=2), probs[:, whole:].sum(dim=1, keepdim=True)], dim=1)
    favourites = [None] * len(pages) if temperature else probs.numpy().argmax(axis=1).tolist()
    return [
        NextToken(*own)
        for own in zip(probs, pages.double().cumsum(dim=1).tolist(), favourites, strict=True)
    ]


def _choose(rng: random.Random, running_sums: list[float]) -> int:
    return rng.choices(range(len(running_sums)), cum_weights=running_sums)[0]
