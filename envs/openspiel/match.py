"""An OpenSpiel match. A player who makes an invalid move forfeits, and gets the lowest score."""

import random
from collections.abc import Mapping
from copy import copy
from typing import Any

from playtune import Dialogue, Match, Outcome, Step

from .texts import Text


class SpielMatch(Match):
    def __init__(self, text: Text, rng: random.Random, growing: bool) -> None:
        self.text, self.state, self._rng = text, text.game.new_initial_state(), rng
        self._dialogues = [Dialogue(text.rules(), growing) for _ in range(2)]
        self._moves: list[list[str]] = [[], []]
        self._legal: dict[int, dict[str, int]] = {}

    def begin(self) -> Step:
        return self._next()

    def step(self, moves: Mapping[int, str]) -> Step:
        named = {seat: read(self._legal[seat], move) for seat, move in moves.items()}
        if illegal := [seat for seat, move in named.items() if move is None]:
            return Step(outcomes=self._forfeit(illegal, "made an illegal move"))
        actions = {}
        for seat, move in named.items():
            assert move is not None
            self._dialogues[seat].answered(moves[seat])
            self._moves[seat].append(move)
            actions[seat] = self._legal[seat][move]
        if self.state.is_simultaneous_node():
            self.state.apply_actions([actions.get(seat, 0) for seat in range(2)])
        else:
            self.state.apply_action(*actions.values())
        return self._next()

    def abandon(self, seat: int) -> Step:
        return Step(outcomes=self._forfeit([seat], "let the match grow too long"))

    def copy(self, rng: random.Random) -> "SpielMatch":
        other = copy(self)
        other.state, other._rng = self.state.clone(), rng
        other._dialogues = list(map(copy, self._dialogues))
        other._moves = list(map(list, self._moves))
        return other

    def _next(self) -> Step:
        state = self.state
        while state.is_chance_node():
            state.apply_action(*self._rng.choices(*zip(*state.chance_outcomes(), strict=True)))
        if state.is_terminal():
            return Step(
                outcomes={seat: self._outcome(seat, state.returns()[seat]) for seat in (0, 1)}
            )
        self._legal = {
            seat: legal for seat in (0, 1) if (legal := legal_moves(self.text, state, seat))
        }
        shown = {seat: self.text.position(state, seat) for seat in self._legal}
        return Step(
            {seat: self._dialogues[seat].ask(position) for seat, position in shown.items()},
            choices={seat: list(moves) for seat, moves in self._legal.items()},
        )

    def _outcome(self, seat: int, score: float) -> Outcome:
        moves = self._moves[seat]
        return Outcome(score=score, facts={"moves": moves}, action=f"played {', '.join(moves)}")

    def _forfeit(self, losers: list[int], why: str) -> dict[int, Outcome]:
        game = self.text.game
        lost = Outcome(score=game.min_utility(), valid=False, action=why)
        return {
            seat: lost if seat in losers else self._outcome(seat, game.max_utility())
            for seat in range(2)
        }


def legal_moves(text: Text, state: Any, seat: int) -> dict[str, int]:
    return {text.move(state, seat, action): action for action in state.legal_actions(seat)}


def read(legal: Mapping[str, int], answer: str) -> str | None:
    """Return the legal move that an answer names."""

    def plain(move: str) -> str:
        return " ".join(move.split()).strip(".*\"'`").lower()

    # Try an exact match first, because in some games two moves differ only in letter case.
    if answer.strip() in legal:
        return answer.strip()
    return {plain(move): move for move in legal}.get(plain(answer))
