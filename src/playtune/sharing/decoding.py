"""Sampling on a CPU. Each prefix is read once, and answers are decoded once while they agree."""

import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from playtune.errors import Stopped
from playtune.model.rows import Answer, Ids, Request, common_length
from playtune.sharing.attention import KeysAndValues
from playtune.sharing.lanes import Lanes
from playtune.sharing.tree import PrefixTree
from playtune.sharing.tree_attention import run_tree

# More requests at once are hardly faster, and each must look past the others' prompts.
_WAVE_REQUESTS = 64
_WAVE_BUDGETS = 4
_TOKENS_A_PAGE = 512


@dataclass
class _Draft:
    dice: random.Random
    """Its own, so that an answer does not depend on its neighbours."""
    lane: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Decoder:
    model: Any
    max_tokens: int
    stop_ids: Collection[int]
    token_budget: int

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request], temperature: float) -> list[Answer]:
        """Temperature 0 is greedy."""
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
                _Draft(random.Random(request.seed), lane)
                for request, lane in zip(own, lane_of.tolist(), strict=True)
            ]
            lanes = Lanes(tree, cache, ends, shape=(len(wave), self.max_tokens - 1))
            self._decode(drafts, lanes, hidden, temperature)
            del lanes  # before the next wave's prefill
            for index, draft in zip(wave, drafts, strict=True):
                answers[index] = Answer(tuple(draft.ids), tuple(draft.logprobs))
            last_prompt, last_path = own[-1].prompt, tree.paths[-1]
        return [answers[index] for index in range(len(requests))]

    def _waves(self, prompts: Sequence[Ids]) -> Iterator[list[int]]:
        """Indices in the order of their prompts, in batches whose cache stays small."""
        wave: list[int] = []
        size = 0
        for index in sorted(range(len(prompts)), key=prompts.__getitem__):
            if wave:
                size += len(prompts[index]) - common_length(prompts[wave[-1]], prompts[index])
            if len(wave) == _WAVE_REQUESTS or size > _WAVE_BUDGETS * self.token_budget:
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
            _draw(drafts, (head @ hidden.T).float(), temperature)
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


def _draw(drafts: Sequence[_Draft], logits: torch.Tensor, temperature: float) -> None:
    """Adds a token to each draft, from its lane's column of the logits.

    It draws a page of the vocabulary and then a token on it, each by its share of the odds. That
    is the same distribution, without a running sum over the whole vocabulary.
    """
    odds = logits.sub_(logits.amax(dim=0)).div_(temperature or 1).exp_()
    pages = odds.split(_TOKENS_A_PAGE)
    page_odds = torch.stack([page.sum(dim=0) for page in pages]).T.tolist()
    favourites = [] if temperature else odds.argmax(dim=0).tolist()
    for draft in drafts:
        if not math.isfinite(total := sum(page_odds[draft.lane])):
            raise Stopped("The model's outputs are no longer finite. Lower the learning rate.")
        if temperature:
            page = _choose(draft.dice, page_odds[draft.lane])
            token = page * _TOKENS_A_PAGE + _choose(draft.dice, pages[page][:, draft.lane].tolist())
        else:
            token = favourites[draft.lane]
        draft.ids.append(token)
        draft.logprobs.append(math.log(float(odds[token, draft.lane]) / total))


def _choose(dice: random.Random, odds: Sequence[float]) -> int:
    return dice.choices(range(len(odds)), odds)[0]
