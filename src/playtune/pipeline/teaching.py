"""Lets a teacher play training matches, and turns its best games into traces for a warm start."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from playtune.evaluation.controls import NO_ATTEMPT_TEXT
from playtune.evaluation.outlook import AnsweringOnce, deal
from playtune.games.loop import Player, play_fixed
from playtune.games.types import Episode, Split
from playtune.plan import Plan
from playtune.utils.errors import Outage
from playtune.utils.seeds import derive_seed, seed_globals

_BATCH = 32


def training_seeds(plan: Plan, count: int) -> list[int]:
    """Return the seeds of up to `count` training matches, none of which is a held-out game."""
    game, first = plan.game.trained[0], derive_seed(plan.settings.seed, "traces")
    seeds = [first + number for number in range(count)]
    if game.closed:
        return seeds
    splits: tuple[Split, ...] = ("validation", "final")
    held_out = {
        match.game
        for split in splits
        for match in deal(game, split, range(plan.settings.games_in(split)))
    }
    dealt = zip(seeds, deal(game, "train", seeds), strict=True)
    return [seed for seed, match in dealt if match.game not in held_out]


def best_attempts(
    plan: Plan, players: Sequence[Player], seeds: Sequence[int], tries: int
) -> Iterator[tuple[Episode | None, float]]:
    """Yield each match's best attempt, and the mean score of its attempts.

    An attempt counts only if it is valid and complete, and scores more than giving up does.
    """
    for first in range(0, len(seeds), _BATCH):
        batch, played = seeds[first : first + _BATCH], []
        try:
            for number, who in enumerate([[AnsweringOnce(NO_ATTEMPT_TEXT)], *[players] * tries]):
                seed_globals("traces", first)
                played.append(play_fixed(plan.game, "train", batch, who, derive_seed(number)))
        except (Outage, KeyboardInterrupt):
            yield from map(_best_of, zip(*played, strict=True)) if played[1:] else ()
            raise
        yield from map(_best_of, zip(*played, strict=True))


def _best_of(games: Sequence[Episode]) -> tuple[Episode | None, float]:
    given_up, *attempts = games
    good = (
        attempt
        for attempt in attempts
        if attempt.valid and attempt.turns and not attempt.cut_off
        if attempt.score > given_up.score or (not given_up.valid and attempt.score)
    )
    best = max(good, key=lambda attempt: attempt.score, default=None)
    return best, fmean(attempt.score for attempt in attempts)


def above_average(results: Sequence[tuple[Episode | None, float]]) -> list[Episode]:
    mean = fmean(score for _, score in results)
    return [best for best, _ in results if best and best.score >= mean - 1e-9]


def as_traces(episode: Episode) -> Iterator[dict[str, Any]]:
    """Yield a trace for each turn. Its prompt gets no loss, since it may hold earlier answers."""
    for turn in episode.turns:
        if turn.move.strip():
            answer = {"role": "assistant", "content": turn.move}
            yield {"prompt": turn.messages, "completion": [answer]}
