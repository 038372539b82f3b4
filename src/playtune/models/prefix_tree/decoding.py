"""Sampling on a CPU. Prompts share their prefixes, and answers share a lane until they differ."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

from playtune.models.drafts import Drafter
from playtune.models.prefix_tree.activations import Activations
from playtune.models.prefix_tree.cache import PromptCache
from playtune.models.prefix_tree.head import Pass
from playtune.models.prefix_tree.lanes import DecodingBatch, Extension, Place
from playtune.models.prefix_tree.network import Network
from playtune.models.prefix_tree.tree import plan_whole_trees
from playtune.models.samples import Completion, Ids, Request, Sample, common_length
from playtune.utils.errors import TrainingStopped

# A wave is a batch of requests that are decoded together. Larger waves are hardly faster.
_WAVE_REQUESTS = 64
_WAVE_ANSWER_TOKENS = 1024  # Short answers mostly agree, so a wave can take more of them.
_REMEMBERED_TOKENS, _MEMO_SIZE = 4, 256

_TOKENS_A_PAGE = 512
# A forward pass reads all the weights, which takes about as long as computing this many tokens.
_PASS_COST = 16


@dataclass(frozen=True)
class NextToken:
    """One next-token distribution, with the vocabulary split into pages of consecutive tokens.

    `draw` samples a page and then a token on that page. That gives the same distribution as
    sampling directly, without a cumulative sum over the whole vocabulary.
    """

    probs: torch.Tensor
    page_sums: list[float]
    """The cumulative sums of the pages' probabilities."""
    favourite: int | None
    """The likeliest token if decoding is greedy, and otherwise None."""
    _token_sums: dict[int, list[float]] = field(default_factory=dict)

    def draw(self, rng: random.Random) -> tuple[int, float]:
        """Sample a token, and return it with its log-probability."""
        if not math.isfinite(total := self.page_sums[-1]):
            raise TrainingStopped(
                "The model's outputs are no longer finite (NaN or inf). Lower the learning rate."
            )
        if (token := self.favourite) is None:
            first = _choose(rng, self.page_sums) * _TOKENS_A_PAGE
            if first not in self._token_sums:
                page = self.probs[first : first + _TOKENS_A_PAGE].tolist()
                self._token_sums[first] = list(accumulate(page))
            token = first + _choose(rng, self._token_sums[first])
        return token, math.log(float(self.probs[token]) / total)

    def copied(self) -> "NextToken":
        """Copy this row of probabilities, so that the batch tensor can be freed."""
        return replace(self, probs=self.probs.clone())


@dataclass(frozen=True)
class Decoding:
    temperature: float
    """The sampling temperature. At 0, decoding is greedy."""
    max_tokens: int
    stop_ids: Collection[int]
    drafter: Drafter

    def has_ended(self, ids: list[int]) -> bool:
        return ids[-1] in self.stop_ids or len(ids) == self.max_tokens


@dataclass
class _Answer:
    rng: random.Random
    """Each answer has its own generator, so that it does not depend on the rest of its batch."""
    prompt: Ids
    place: Place
    draft: Ids = ()
    """The guessed tokens that the latest pass computed, after the last token of `ids`."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def extend(self, probs: NextToken) -> None:
        token, logprob = probs.draw(self.rng)
        self.ids.append(token)
        self.logprobs.append(logprob)

    def completion(self) -> Completion:
        return Completion(tuple(self.ids), tuple(self.logprobs))


class Decoder:
    """Samples and scores answers. It caches results, so it is valid for one set of weights."""

    @torch.inference_mode()
    def __init__(
        self, network: Network, token_budget: int, activations: Activations, counts: Counter[str]
    ) -> None:
        self.cache, self._budget = PromptCache(network, activations), token_budget
        self._memo: dict[tuple[Ids, Ids, float], NextToken] = {}
        """Next-token distributions, keyed by the prompt, the answer so far and the temperature."""
        self._is_first_turn = True
        self._counts = counts

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request], how: Decoding) -> list[Completion]:
        answers = [self._recall(request, how) for request in requests]
        rest = {index: requests[index].prompt for index, answer in enumerate(answers) if not answer}
        for wave in _waves(rest, how.max_tokens, self.cache.room // 2):
            # Keep no earlier prompts in the first turn: most games have only one turn, and would
            # fill the cache for nothing.
            if self._is_first_turn or len(self.cache) > self.cache.room:
                self.cache.keep_only({rest[index]: None for index in wave})
            decoded = self._decode([requests[index] for index in wave], how)
            for index, answer in zip(wave, decoded, strict=True):
                answers[index] = answer
        self._is_first_turn = False
        return [answer for answer in answers if answer]

    @torch.inference_mode()
    def read(self, samples: Sequence[Sample], temperature: float) -> dict[int, torch.Tensor]:
        """Return the log-probabilities of given answers, by the index of their sample."""
        logprobs: dict[int, torch.Tensor] = {}
        for wave in plan_whole_trees(samples, self.cache.room // 2):
            batch = [samples[index] for index in wave]
            if len(self.cache) > self.cache.room:
                self.cache.keep_only({sample.prompt: None for sample in batch})
            starts = [
                sample.prompt + sample.answer[:n]
                for sample in batch
                for n in range(len(sample.answer))
            ]
            rows = {start: row for row, start in enumerate(sorted(set(starts)))}
            _, states = self.cache.read(list(rows), self._budget)
            scored = Pass(wave, states, torch.tensor([rows[start] for start in starts]))
            logprobs |= scored.logprobs(self.cache.network.head, samples, temperature)
        return logprobs

    def _recall(self, request: Request, how: Decoding) -> Completion | None:
        """Sample an answer from cached distributions alone, or return None if one is missing.

        A game's later turns often repeat an earlier prompt. The request's seed still decides the
        answer.
        """
        if (request.prompt, (), how.temperature) not in self._memo:
            return None
        answer = _Answer(random.Random(request.seed), request.prompt, Place(0, 0))
        while probs := self._memo.get((request.prompt, tuple(answer.ids), how.temperature)):
            answer.extend(probs)
            if how.has_ended(answer.ids):
                return answer.completion()
        return None

    def _decode(self, requests: Sequence[Request], how: Decoding) -> list[Completion]:
        counts = Counter(request.prompt for request in requests)
        paths, hidden = self.cache.read(list(counts), self._budget)
        places = {prompt: Place(lane, lane) for lane, prompt in enumerate(counts)}
        answers = [
            _Answer(random.Random(request.seed), request.prompt, places[request.prompt])
            for request in requests
        ]
        running, lanes = answers, None
        while running := self._extend(running, hidden, how):
            lanes = lanes or DecodingBatch(self.cache, paths, counts, how.max_tokens - 1)
            hidden = self._advance(lanes, running, how)
        return [answer.completion() for answer in answers]

    def _extend(self, answers: list[_Answer], hidden: torch.Tensor, how: Decoding) -> list[_Answer]:
        """Extend each answer until it departs from its draft, and return the unfinished answers.

        Every token is drawn from the model in the same way as without a draft. A draft only means
        that the next distribution may have been computed already.
        """
        by_row = next_tokens(self.cache.network.logits(hidden).float(), how.temperature)
        self._counts.update(decode_steps=1)
        for answer in answers:
            for row, guess in enumerate([*answer.draft, None], answer.place.row):
                if len(answer.ids) < _REMEMBERED_TOKENS and len(self._memo) < _MEMO_SIZE:
                    key = answer.prompt, tuple(answer.ids), how.temperature
                    self._memo[key] = self._memo.get(key) or by_row[row].copied()
                answer.extend(by_row[row])
                if answer.ids[-1] != guess or how.has_ended(answer.ids):
                    break
            accepted = row - answer.place.row
            self._counts.update(drafted_tokens=len(answer.draft), accepted_tokens=accepted)
        return [answer for answer in answers if not how.has_ended(answer.ids)]

    def _advance(self, lanes: DecodingBatch, answers: list[_Answer], how: Decoding) -> torch.Tensor:
        """Compute each distinct answer's last token and its draft, and return the hidden states."""
        alike: dict[tuple[int, int, int], list[_Answer]] = defaultdict(list)
        for answer in answers:
            alike[answer.place.lane, len(answer.ids) - 1, answer.ids[-1]].append(answer)
        extensions = []
        for (lane, kept, token), [first, *_] in alike.items():
            draft = how.drafter.draft((*first.prompt, *first.ids), len(alike), _PASS_COST)
            extensions.append(Extension(lane, kept, (token, *draft)[: how.max_tokens - 1 - kept]))
        places, hidden = lanes.advance(extensions)
        for copies, extension, place in zip(alike.values(), extensions, places, strict=True):
            for answer in copies:
                answer.place, answer.draft = place, extension.tokens[1:]
        return hidden


def _waves(prompts: dict[int, Ids], max_tokens: int, room: int) -> Iterator[list[int]]:
    """Yield request indices, sorted by prompt, in batches of about `room` prompt tokens."""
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
    """Return a distribution for each row of `logits`. This may overwrite `logits`."""
    probs = (logits if temperature in (0, 1) else logits.div_(temperature)).softmax(dim=1)
    whole = probs.shape[1] // _TOKENS_A_PAGE * _TOKENS_A_PAGE
    full_pages = probs[:, :whole].view(len(probs), whole // _TOKENS_A_PAGE, _TOKENS_A_PAGE)
    pages = torch.cat([full_pages.sum(dim=2), probs[:, whole:].sum(dim=1, keepdim=True)], dim=1)
    favourites = [None] * len(pages) if temperature else probs.numpy().argmax(axis=1).tolist()
    return [
        NextToken(*fields)
        for fields in zip(probs, pages.double().cumsum(dim=1).tolist(), favourites, strict=True)
    ]


def _choose(rng: random.Random, running_sums: list[float]) -> int:
    return rng.choices(range(len(running_sums)), cum_weights=running_sums)[0]
