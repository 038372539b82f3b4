"""Estimates, before training, how many final games to play and what gain they can detect."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from playtune.config.settings import Settings
from playtune.evaluation.intervals import Interval, detectable, interval
from playtune.evaluation.seen import digest
from playtune.games.guarded import GuardedGame
from playtune.games.loop import Decision, play_fixed
from playtune.games.types import Episode, Split, Turn
from playtune.utils.errors import FaultInUserCode

MOST_GAMES = 2048
# Three models play each final game. Together they cost about as much as one training answer.
_ANSWERS_A_GAME = 10
_CHANGED = 0.15  # In a typical run, training changes the result of this share of the games.
_FEW = 8


class Dealt(NamedTuple):
    unit: Hashable
    """The independent unit. Games with the same unit count as one observation."""
    game: Hashable
    """The game's identity. Games with the same value look the same to the model."""


def choose_final_games(settings: Settings, games: Iterable[GuardedGame]) -> int:
    """Return the number of final games that costs about a tenth of the training.

    Beyond the default number, no games are added that would only repeat earlier ones.
    """
    answers = sum(stage.steps * stage.answers_per_step for stage in settings.stages)
    fewest, affordable = settings.games_in("final"), min(answers // _ANSWERS_A_GAME, MOST_GAMES)
    if settings.final_games or affordable <= fewest or not settings.final_evaluation:
        return fewest
    return max(fewest, *(_useful_games(game, affordable) for game in games))


def _useful_games(game: GuardedGame, most: int) -> int:
    if game.closed:
        return most
    if game.dataset and not game.dataset.rows.is_shared:
        return min(game.dataset.rows.size("final"), most)
    firsts = {
        match.unit: seed for seed, match in reversed([*enumerate(deal(game, "final", range(most)))])
    }
    return max(firsts.values()) + 1


def deal(game: GuardedGame, split: Split, seeds: Sequence[int]) -> list[Dealt]:
    """Identify these matches of a split, without a model.

    Matches that could turn out to differ during play each count as distinct.
    """
    unknown = [Dealt(seed, (split, seed)) for seed in seeds]
    if game.dataset:  # Use the rows, to avoid starting an environment that generates tasks.
        units = (game.dataset.rows.unit(split, seed) for seed in seeds)
        return [
            Dealt(unit, unit) if unit else fallback
            for unit, fallback in zip(units, unknown, strict=True)
        ]
    try:
        is_one_turn, episodes = _is_one_turn(game), _opened(game, split, seeds, "")
    except FaultInUserCode:  # The preflight's probes report this error.
        return unknown
    matches = []
    for episode, match in zip(episodes, unknown, strict=True):
        opening = episode.turns and digest(episode.turns[0].messages)
        if is_one_turn:
            match = Dealt(episode.unit or opening, opening)
        matches.append(Dealt(episode.unit, (episode.unit, opening)) if episode.unit else match)
    return matches


def _is_one_turn(game: GuardedGame) -> bool:
    """Return whether the first answer ends a match, even if that answer is valid."""
    demonstrations = (game.demonstration(seed) or () for seed in range(_FEW))
    firsts = (
        next((m["content"] for m in messages if m["role"] == "assistant"), "")
        for messages in demonstrations
    )
    answers = dict.fromkeys(["", *firsts])
    episodes = [
        episode for text in answers for episode in _opened(game, "train", range(_FEW), text)
    ]
    goes_on = game.seats > 1 or any(episode.outgrown for episode in episodes)
    return not goes_on and any(episode.valid for episode in episodes)


def _opened(game: GuardedGame, split: Split, seeds: Sequence[int], answer: str) -> list[Episode]:
    """Play the first turn of each match."""
    return play_fixed(game, split, seeds, [AnsweringOnce(answer)], 0)


@dataclass(frozen=True)
class AnsweringOnce:
    text: str

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        return [
            None
            if decision.table and decision.table.turns[decision.seat]
            else Turn(decision.messages, self.text)
            for decision in decisions
        ]


def smallest_gain(units: int) -> float | None:
    """Return the smallest gain in accuracy that this many units detect with 80% power."""

    def variance(gain: float) -> float:
        return max(_CHANGED, gain) - gain**2

    def span(gain: float) -> Interval:
        step = math.sqrt(variance(gain))
        return interval([gain + step * (-1) ** unit for unit in range(units // 2 * 2)], -1, 1)

    return detectable(span, lambda gain: math.sqrt(variance(gain) / units), largest=1)
