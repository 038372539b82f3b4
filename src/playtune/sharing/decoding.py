"""Sampling on a CPU. Each prefix is read once, and answers are decoded once while they agree."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from playtune.model.rows import Answer, Ids, Request, common_length
from playtune.sharing.attention import KeysAndValues
from playtune.sharing.lanes import Lanes
from playtune.sharing.next_token import NextToken, next_tokens
from playtune.sharing.tree import PrefixTree
from playtune.sharing.tree_attention import run_tree

# More requests at once are hardly faster, and each must look past the others' prompts.
_WAVE_REQUESTS = 64
_WAVE_BUDGETS = 4
_WAVE_ANSWER_TOKENS = 1024  # short answers mostly agree, so a wave can take more of them
_REMEMBERED_TOKENS, _MEMO_SIZE = 4, 256

Memo = dict[tuple[Ids, Ids, float], NextToken]
"""By prompt, start of an answer and temperature. It holds only while the weights do."""


@dataclass
class _Draft:
    dice: random.Random
    """Its own, so that an answer does not depend on its neighbours."""
    prompt: Ids
    lane: int = 0
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def extend(self, odds: NextToken) -> None:
        token, logprob = odds.draw(self.dice)
        self.ids.append(token)
        self.logprobs.append(logprob)

    def answer(self) -> Answer:
        return Answer(tuple(self.ids), tuple(self.logprobs))


@dataclass(frozen=True)
class Decoder:
    model: Any
    max_tokens: int
    stop_ids: Collection[int]
    token_budget: int
    memo: Memo = field(default_factory=dict)

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request], temperature: float) -> list[Answer]:
        """Temperature 0 is greedy."""
        recalled = [self._recall(request, temperature) for request in requests]
        rest = [each for each, answer in zip(requests, recalled, strict=True) if answer is None]
        decoded = iter(self._decode_all(rest, temperature))
        return [answer or next(decoded) for answer in recalled]

    def _recall(self, request: Request, temperature: float) -> Answer | None:
        """A game's later turns often ask what an earlier one did. The dice still decide."""
        if (request.prompt, (), temperature) not in self.memo:
            return None
        draft = _Draft(random.Random(request.seed), request.prompt)
        while odds := self.memo.get((request.prompt, tuple(draft.ids), temperature)):
            draft.extend(odds)
            if self._has_ended(draft.ids):
                return draft.answer()
        return None

    def _decode_all(self, requests: Sequence[Request], temperature: float) -> list[Answer]:
        answers: dict[int, Answer] = {}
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
            lanes = Lanes(tree, cache, ends, shape=(len(wave), self.max_tokens - 1))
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
        self, drafts: list[_Draft], lanes: Lanes, hidden: torch.Tensor, temperature: float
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
