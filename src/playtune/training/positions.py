"""Turns each position at which the model chose among legal moves into a sample for every move.

The gradient of any function of the moves' log-probabilities is a weighted sum of their gradients.
So the policy that is renormalised over legal moves needs no loss of its own. The weights of that
sum are passed to the usual loss as the samples' advantages.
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

_MIN_UNIFORM_WEIGHT = 0.02
"""The smallest weight of the pull towards a uniform policy.

Without it, a move whose probability has fallen to zero would have no gradient to recover by.
"""
_WORTH_OF_PLAYOUTS = 16
"""A position's playouts get the same weight as this many further visits to it."""


@dataclass(frozen=True)
class Position:
    legal: LegalMoves
    visits: int
    played: Array
    """For each move, the advantages of the visits that chose it, summed and divided by `visits`."""
    values: Array
    """Each move's advantage, as estimated by playouts."""
    playout_share: float
    """The weight of the playouts in the position's gradient. Its visits have the rest."""
    reference: Array | None = None
    """The KL reference's log-probabilities, renormalised over the legal moves."""

    @property
    def moves(self) -> list[Sample]:
        return [Sample(self.legal.context_ids, ids) for ids in self.legal.answer_ids]

    def with_reference(self, logprobs: Iterator[float]) -> Self:
        """Return the position with reference log-probabilities, taking one for each move."""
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
        by_visits = self.played - policy * self.played.sum() + _value_gradient(bonuses, policy)
        by_playouts = _value_gradient(self.values + bonuses, policy)
        # As weights, the policy gives the gradient of the log of the legal moves' total
        # probability, which teaches the model to answer legally. While that total is small, the
        # policy is an accident of wording, so all moves get nearly equal weight.
        mass = min(sum(map(math.exp, self.legal.logprobs)), 1 - _MIN_UNIFORM_WEIGHT)
        toward_legal = mass * policy + (1 - mass) / len(policy)
        weights = by_visits + self.playout_share * (by_playouts - by_visits) + toward_legal
        return [
            replace(move, advantage=float(weight), copies=self.visits)
            for move, weight in zip(self.moves, weights, strict=True)
        ]


def _value_gradient(values: Array, policy: Array) -> Array:
    """Return the gradient of the expected value, as a weight for each move."""
    return np.asarray(policy * (values - policy @ values))


def positions_in(
    turns: Sequence[tuple[Turn, float]], values: Mapping[PositionKey, Array]
) -> list[Position]:
    """Group turns, each paired with its advantage, into positions.

    Turns with the same prompt but different reasoning form separate positions.
    """
    visit_counts = Counter(position_of(turn) for turn, _ in turns)
    visits = defaultdict(list)
    for turn, advantage in turns:
        if legal := turn.legal:
            visits[position_of(turn), replace(legal, chosen=0)].append((legal.chosen, advantage))
    positions = []
    for (key, legal), choices in visits.items():
        chosen, advantages = zip(*choices, strict=True)
        played = np.bincount(chosen, advantages, len(legal.texts)) / len(choices)
        share = (
            _WORTH_OF_PLAYOUTS / (_WORTH_OF_PLAYOUTS + visit_counts[key] - 1)
            if key in values
            else 0.0
        )
        positions.append(Position(legal, len(choices), played, values.get(key, 0 * played), share))
    return positions


def legal_mass(turns: Iterable[Turn]) -> float:
    """Return the mean probability that a freely decoded answer is legal, over turns with moves."""
    masses = [sum(map(math.exp, turn.legal.logprobs)) for turn in turns if turn.legal]
    return fmean(masses or [1.0])
