"""The one loop that plays every game, for training and evaluation alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from playtune.games.types import Episode, Game, Messages, Split, Turn
from playtune.seeds import derive_seed


@dataclass(frozen=True)
class Decision:
    messages: Messages
    seed: int


class Player(Protocol):
    def answer(self, decisions: Sequence[Decision]) -> list[Turn]: ...


@dataclass(frozen=True)
class ScriptedPlayer:
    script: Callable[[Messages], str]

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        return [Turn(each.messages, self.script(each.messages)) for each in decisions]


def play(
    game: Game, split: Split, seeds: Sequence[int], players: Sequence[Player], sampling_seed: int
) -> list[Episode]:
    """Plays a match for each seed, side by side, with one call to each seat's player a turn.

    Returns the episodes by match, then by seat. A repeated seed repeats the match, with fresh
    randomness for the players.
    """
    matches = [game.match(split, seed) for seed in seeds]
    steps = [match.begin() for match in matches]
    turns: list[list[list[Turn]]] = [[[] for _ in players] for _ in matches]
    while running := [index for index, step in enumerate(steps) if step.observations]:
        moves: dict[int, dict[int, str]] = {index: {} for index in running}
        for seat, player in enumerate(players):
            asked = [index for index in running if seat in steps[index].observations]
            decisions = [
                Decision(
                    # Copied, since a game may go on appending to its conversation.
                    [dict(message) for message in steps[index].observations[seat]],
                    derive_seed(sampling_seed, index, seat, len(turns[index][seat])),
                )
                for index in asked
            ]
            for index, turn in zip(asked, player.answer(decisions) if asked else [], strict=True):
                turns[index][seat].append(turn)
                moves[index][seat] = turn.text
        for index in running:
            steps[index] = matches[index].step(moves[index])
    return [
        Episode(**vars(step.outcomes[seat]), split=split, seed=seed, seat=seat, turns=tuple(own))
        for seed, step, by_seat in zip(seeds, steps, turns, strict=True)
        for seat, own in enumerate(by_seat)
    ]
