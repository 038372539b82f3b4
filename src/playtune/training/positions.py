"""Turns each position at which the model chose among legal moves into a sample for every move.

The gradient of any function of the moves' log-probabilities is a weighted sum of their gradients.
So the renormalised policy needs no loss of its own: the weights are the samples' advantages.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Self

import numpy as np
from scipy.special import log_softmax

from playtune.games.types import LegalMoves, Turn
from playtune.models.samples import Sample
from playtune.training.advantages import Array
from playtune.training.playouts import PositionKey, position_of

_KEPT_ALIVE = 0.02
"""The least pull towards equal moves. A move of no probability has no gradient to come back by."""
_WORTH_OF_PLAYOUTS = 16
"""So many further visits to a position count as much as its playouts do."""


@dataclass(frozen=True)
class Position:
    legal: LegalMoves
    visits: int
    played: Array
    """For each move, the advantages of the visits that chose it, summed and divided by `visits`."""
    values: Array
    """What playouts found each move to be worth."""
    playout_share: float
    """How far the position goes by its playouts, and not by its visits."""
    reference: Array | None = None
    """The log-probabilities of the KL's reference, renormalised."""

    @property
    def moves(self) -> list[Sample]:
        return [Sample(self.legal.context_ids, ids) for ids in self.legal.answer_ids]

    def with_reference(self, logprobs: Iterator[float]) -> Self:
        """Take one of these for each move."""
        return replace(self, reference=log_softmax(list(islice(logprobs, len(self.played)))))

    @property
    def kl(self) -> float:
        logs = log_softmax(self.legal.logprobs)
        return float(np.exp(logs) @ (logs - self.reference))

    def samples(self, entropy_weight: float, kl_weight: float) -> list[Sample]:
        logs = log_softmax(self.legal.logprobs)
        policy, bonuses = np.exp(logs), -entropy_weight * logs
        if self.reference is not None:
            bonuses -= kl_weight * (logs - self.reference)
        by_visits = self.played - policy * self.played.sum() + _pull(bonuses, policy)
        by_playouts = _pull(self.values + bonuses, policy)
        # The policy is the gradient of the log of the legal moves' total probability. While that is
        # small the policy is an accident of wording, so all moves are taught alike.
        mass = min(sum(map(math.exp, self.legal.logprobs)), 1 - _KEPT_ALIVE)
        toward_legal = mass * policy + (1 - mass) / len(policy)
        weights = by_visits + self.playout_share * (by_playouts - by_visits) + toward_legal
        return [
            replace(move, advantage=float(weight), copies=self.visits)
            for move, weight in zip(self.moves, weights, strict=True)
        ]


def _pull(values: Array, policy: Array) -> Array:
    """Return the gradient of the expected value, as a weight for each move."""
    return np.asarray(policy * (values - policy @ values))


def positions_in(
    turns: Sequence[tuple[Turn, float]], values: Mapping[PositionKey, Array]
) -> list[Position]:
    """Each turn comes with its advantage. Turns that reasoned differently stay apart."""
    met = Counter(position_of(turn) for turn, _ in turns)
    visits = defaultdict(list)
    for turn, advantage in turns:
        if legal := turn.legal:
            visits[position_of(turn), replace(legal, chosen=0)].append((legal.chosen, advantage))
    positions = []
    for (key, legal), own in visits.items():
        chosen, advantages = zip(*own, strict=True)
        played = np.bincount(chosen, advantages, len(legal.texts)) / len(own)
        share = _WORTH_OF_PLAYOUTS / (_WORTH_OF_PLAYOUTS + met[key] - 1) if key in values else 0.0
        positions.append(Position(legal, len(own), played, values.get(key, 0 * played), share))
    return positions


def legal_mass(turns: Iterable[Turn]) -> float:
    """Return how likely a free answer is to be a legal one, in the turns that list any."""
    masses = [sum(map(math.exp, turn.legal.logprobs)) for turn in turns if turn.legal]
    return fmean(masses or [1.0])
