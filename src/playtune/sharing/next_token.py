"""Draws a page of the vocabulary and then a token on it, each by its share of the odds.

That is the same distribution as a plain draw, without a running sum over the whole vocabulary.
"""

import math
import random
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

from playtune.errors import Stopped

_TOKENS_A_PAGE = 512


@dataclass(frozen=True)
class NextToken:
    odds: torch.Tensor
    page_sums: list[float]
    """Running."""
    favourite: int | None
    """Where decoding is greedy."""
    _token_sums: dict[int, list[float]] = field(default_factory=dict)

    def draw(self, dice: random.Random) -> tuple[int, float]:
        """A token and its log-probability."""
        if not math.isfinite(total := self.page_sums[-1]):
            raise Stopped("The model's outputs are no longer finite. Lower the learning rate.")
        if (token := self.favourite) is None:
            first = _choose(dice, self.page_sums) * _TOKENS_A_PAGE
            if first not in self._token_sums:
                page = self.odds[first : first + _TOKENS_A_PAGE].tolist()
                self._token_sums[first] = list(accumulate(page))
            token = first + _choose(dice, self._token_sums[first])
        return token, math.log(float(self.odds[token]) / total)

    def alone(self) -> "NextToken":
        """Without a hold on the other lanes' odds."""
        return replace(self, odds=self.odds.clone())


def next_tokens(logits: torch.Tensor, temperature: float) -> list[NextToken]:
    """One for each column of the logits, which it overwrites."""
    odds = logits.sub_(logits.amax(dim=0)).div_(temperature or 1).exp_()
    pages = torch.stack([page.sum(dim=0) for page in odds.split(_TOKENS_A_PAGE)]).T.tolist()
    favourites = [None] * len(pages) if temperature else odds.argmax(dim=0).tolist()
    return [
        NextToken(odds[:, lane], list(accumulate(own)), favourites[lane])
        for lane, own in enumerate(pages)
    ]


def _choose(dice: random.Random, running_sums: list[float]) -> int:
    return dice.choices(range(len(running_sums)), cum_weights=running_sums)[0]
