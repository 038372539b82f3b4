"""Sampling on a CPU. Each prefix is read once, and answers are decoded once while they agree."""

import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch

from playtune.models.prefix_tree.attention import (
    KeysAndValues,
    additive_mask,
    flash,
    hidden_states,
    run_tree,
)
from playtune.models.prefix_tree.tree import PrefixTree, sees
from playtune.models.samples import Completion, Ids, Request, common_length
from playtune.utils.errors import TrainingStopped

# More requests at once are hardly faster, and each must look past the others' prompts.
_WAVE_REQUESTS = 64
_WAVE_BUDGETS = 4
_WAVE_ANSWER_TOKENS = 1024  # short answers mostly agree, so a wave can take more of them
_REMEMBERED_TOKENS, _MEMO_SIZE = 4, 256

_TOKENS_A_PAGE = 512


class KVCache:
    """Of the answers that are being decoded together. Each distinct answer has a lane.

    A lane holds only its answer's keys and values. All read the one copy of the prompts'.
    """

    def __init__(
        self, tree: PrefixTree, prompts: KeysAndValues, ends: torch.Tensor, shape: tuple[int, int]
    ) -> None:
        """Starts with a lane at each of the nodes `ends`. `shape` is the most lanes and tokens."""
        heads, _, width = prompts[0][0].shape
        self._prompts = prompts
        self._answers = [keys.new_empty(2, shape[0], heads, shape[1], width) for keys, _ in prompts]
        visible = sees(ends[:, None], torch.arange(len(tree)), tree.ends)
        self._masks = additive_mask(visible, prompts[0][0].dtype)
        self._depths = tree.depths[ends]
        self._length = 0

    def advance(
        self, model: Any, steps: Sequence[tuple[int, int]]
    ) -> tuple[list[int], torch.Tensor]:
        """Each step is a lane and its next token. A lane forks with two steps, and ends with none.

        Returns each step's new lane, and the hidden states by lane.
        """
        places = _places([lane for lane, _ in steps])
        by_place = [step for _, step in sorted(zip(places, steps, strict=True))]
        parents, tokens = torch.tensor(by_place).T
        [moved] = torch.where(parents != torch.arange(len(parents)))
        if len(moved) and self._length:
            for cache in self._answers:
                cache[:, moved, :, : self._length] = cache[:, parents[moved], :, : self._length]
        self._masks, self._depths = self._masks[parents], self._depths[parents] + 1
        self._length += 1
        return places, hidden_states(model, tokens, self._depths, self._attention)

    def _attention(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        heads, lanes, width = keys.shape
        own_keys, own_values = self._answers[layer][:, :lanes, :, : self._length]
        own_keys[:, :, -1], own_values[:, :, -1] = keys.transpose(0, 1), values.transpose(0, 1)
        prompt = [each[None] for each in self._prompts[layer]]
        on_prompt, prompt_total = flash(queries[None], *prompt, attn_mask=self._masks, scale=scale)
        # The query heads that share a key head take the place of a lane's tokens.
        by_lane = queries.transpose(0, 1).reshape(lanes, heads, -1, width)
        on_own, own_total = flash(by_lane, own_keys, own_values, scale=scale)
        # The two softmaxes become one when each is weighted by its sum.
        own_share = (own_total.flatten(1) - prompt_total[0].T).sigmoid()[..., None]
        return torch.lerp(
            on_prompt[0].transpose(0, 1), on_own.flatten(1, 2), own_share.to(keys.dtype)
        )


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


Memo = dict[tuple[Ids, Ids, float], NextToken]
"""By prompt, start of an answer and temperature. It holds only while the weights do."""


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


@dataclass(frozen=True)
class Decoder:
    model: Any
    max_tokens: int
    stop_ids: Collection[int]
    token_budget: int
    memo: Memo = field(default_factory=dict)

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        """Temperature 0 is greedy."""
        recalled = [self._recall(request, temperature) for request in requests]
        rest = [each for each, answer in zip(requests, recalled, strict=True) if answer is None]
        decoded = iter(self._decode_all(rest, temperature))
        return [answer or next(decoded) for answer in recalled]

    def _recall(self, request: Request, temperature: float) -> Completion | None:
        """A game's later turns often ask what an earlier one did. The seed still decides."""
        if (request.prompt, (), temperature) not in self.memo:
            return None
        draft = _Draft(random.Random(request.seed), request.prompt)
        while probs := self.memo.get((request.prompt, tuple(draft.ids), temperature)):
            draft.extend(probs)
            if self._has_ended(draft.ids):
                return draft.answer()
        return None

    def _decode_all(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        answers: dict[int, Completion] = {}
        last_prompt: Ids = ()
        last_path: list[int] = []
        cache: KeysAndValues = ()
        for wave in self._waves([request.prompt for request in requests]):
            own = [requests[index] for index in wave]
            tree = PrefixTree([request.prompt for request in own])
            # Whatever this wave shares with earlier ones, it shares with the last prompt.
            kept = last_path[: common_length(last_prompt, own[0].prompt[:-1])]
            cache = [(keys[:, kept], values[:, kept]) for keys, values in cache] if kept else ()
            ends, lane_of = torch.tensor([path[-1] for path in tree.paths]).unique(
                return_inverse=True
            )
            hidden, cache = self._prefill(tree, cache, len(kept), ends)
            drafts = [
                _Draft(random.Random(request.seed), request.prompt, lane)
                for request, lane in zip(own, lane_of.tolist(), strict=True)
            ]
            lanes = KVCache(tree, cache, ends, shape=(len(wave), self.max_tokens - 1))
            self._decode(drafts, lanes, hidden, temperature)
            del lanes  # before the next wave's prefill
            for index, draft in zip(wave, drafts, strict=True):
                answers[index] = draft.answer()
            last_prompt, last_path = own[-1].prompt, tree.paths[-1]
        return [answers[index] for index in range(len(requests))]

    def _waves(self, prompts: Sequence[Ids]) -> Iterator[list[int]]:
        """Indices in the order of their prompts, in batches whose cache stays small."""
        wave: list[int] = []
        size, most = 0, max(_WAVE_REQUESTS, _WAVE_ANSWER_TOKENS // self.max_tokens)
        for index in sorted(range(len(prompts)), key=prompts.__getitem__):
            if wave:
                size += len(prompts[index]) - common_length(prompts[wave[-1]], prompts[index])
            if len(wave) == most or size > _WAVE_BUDGETS * self.token_budget:
                yield wave
                wave, size = [], 0
            wave.append(index)
        if wave:
            yield wave

    def _prefill(
        self, tree: PrefixTree, cache: KeysAndValues, known: int, ends: torch.Tensor
    ) -> tuple[torch.Tensor, KeysAndValues]:
        """The hidden states at `ends`, and the cache of the whole tree."""
        states = []
        for first in range(known, len(tree), self.token_budget):
            hidden, cache = run_tree(self.model, tree, cache, stop=first + self.token_budget)
            states.append(hidden[ends[(first <= ends) & (ends < first + len(hidden))] - first])
        return torch.cat(states), cache

    def _decode(
        self, drafts: list[_Draft], lanes: KVCache, hidden: torch.Tensor, temperature: float
    ) -> None:
        head = self.model.get_output_embeddings().weight
        while True:
            by_lane = next_tokens((head @ hidden.T).float(), temperature)
            for draft in drafts:
                if len(draft.ids) < _REMEMBERED_TOKENS and len(self.memo) < _MEMO_SIZE:
                    key = draft.prompt, tuple(draft.ids), temperature
                    self.memo[key] = self.memo.get(key) or by_lane[draft.lane].alone()
                draft.extend(by_lane[draft.lane])
            drafts = [draft for draft in drafts if not self._has_ended(draft.ids)]
            if not drafts:
                return
            steps = sorted({(draft.lane, draft.ids[-1]) for draft in drafts})
            places, hidden = lanes.advance(self.model, steps)
            new_lanes = dict(zip(steps, places, strict=True))
            for draft in drafts:
                draft.lane = new_lanes[draft.lane, draft.ids[-1]]

    def _has_ended(self, ids: list[int]) -> bool:
        return ids[-1] in self.stop_ids or len(ids) == self.max_tokens


def _places(parents: Sequence[int]) -> list[int]:
    """A different lane below `len(parents)` for each. It is the parent's own wherever possible."""
    staying = {parent: index for index, parent in enumerate(parents) if parent < len(parents)}
    free = (lane for lane in range(len(parents)) if lane not in staying)
    return [
        parent if staying.get(parent) == index else next(free)
        for index, parent in enumerate(parents)
    ]


def next_tokens(logits: torch.Tensor, temperature: float) -> list[NextToken]:
    """One for each column of the logits, which it overwrites."""
    probs = logits.sub_(logits.amax(dim=0)).div_(temperature or 1).exp_()
    pages = torch.stack([page.sum(dim=0) for page in probs.split(_TOKENS_A_PAGE)]).T.tolist()
    favourites = [None] * len(pages) if temperature else probs.argmax(dim=0).tolist()
    return [
        NextToken(probs[:, lane], list(accumulate(own)), favourites[lane])
        for lane, own in enumerate(pages)
    ]


def _choose(rng: random.Random, running_sums: list[float]) -> int:
    return rng.choices(range(len(running_sums)), cum_weights=running_sums)[0]
