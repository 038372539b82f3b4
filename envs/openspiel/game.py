"""Any two-player OpenSpiel game, with its scripted opponents and exact metrics."""

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any, ClassVar, Literal

from pydantic import field_validator

from playtune import Dialogue, Episode, Game, Messages, Opponent, Split

from .match import SpielMatch, legal_moves, read
from .players import at_equilibrium, at_random, exploiting, perfect
from .texts import TEXTS, Text, TicTacToeGrid

_SOLVED_BY_SEARCH = ("tic_tac_toe", "nim")
_CLOSED = (*_SOLVED_BY_SEARCH, "kuhn_poker", "leduc_poker")


@cache
def load(name: str, as_grid: bool = False) -> Text:
    try:
        import pyspiel
    except ImportError:
        raise ImportError('OpenSpiel is missing. Run: pip install ".[openspiel]"') from None
    if name.partition("(")[0] not in pyspiel.registered_names():
        raise ValueError(f"name one of OpenSpiel's games, such as {', '.join(TEXTS)}")
    game = pyspiel.load_game(name)
    kind = game.get_type()
    if (
        game.num_players() != 2
        or kind.chance_mode == pyspiel.GameType.ChanceMode.SAMPLED_STOCHASTIC
    ):
        raise ValueError("name a game for two players whose chance events can be seeded")
    if as_grid and kind.short_name == "tic_tac_toe":
        return TicTacToeGrid(game)
    return TEXTS.get(kind.short_name, Text)(game)


def _decisions(state: Any) -> Iterator[Any]:
    if not state.is_terminal():
        if not state.is_chance_node():
            yield state
        for action in state.legal_actions():
            yield from _decisions(state.child(action))


class OpenSpiel(Game):
    seats: ClassVar[int] = 2
    name: str = "tic_tac_toe"
    """The game's name, with any parameters, as in `nim(pile_sizes=1;2;3)`."""
    conversation: bool = False
    board: Literal["lists", "grid"] = "lists"
    """How a tic-tac-toe position is written in the prompt."""
    evaluate_against: tuple[str, ...] = ()
    """The opponents in evaluation. The default is `expert` in Kuhn poker, and otherwise `random`.
    """

    @field_validator("name")
    @classmethod
    def _loads(cls, name: str) -> str:
        load(name)
        return name

    @property
    def kind(self) -> str:
        return self.name.partition("(")[0]

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return self.kind in _CLOSED or self.kind.startswith("matrix_")

    @property
    def perfect_information(self) -> bool:  # type: ignore[override]
        kind = load(self.name).game.get_type()
        return (kind.information.name, kind.dynamics.name) == ("PERFECT_INFORMATION", "SEQUENTIAL")

    def model_post_init(self, _: Any) -> None:
        load(self.name)  # Pydantic does not validate the default name.

    def match(self, split: Split, seed: int) -> SpielMatch:
        text = load(self.name, self.board == "grid")
        return SpielMatch(text, random.Random(f"{split} {seed}"), self.conversation)

    def opponents(self) -> dict[str, Opponent]:
        if self.kind in _SOLVED_BY_SEARCH:
            return {"random": at_random, "perfect": perfect, "expert": exploiting}
        if self.kind == "kuhn_poker":
            return {"random": at_random, "expert": at_equilibrium}
        return {"random": at_random}

    def evaluation_opponents(self) -> Sequence[str]:
        """Return the opponents in evaluation.

        Kuhn poker uses `expert`, because against random play, always betting earns more than sound
        play does.
        """
        return self.evaluate_against or ["expert" if self.kind == "kuhn_poker" else "random"]

    def metric_opponents(self) -> Sequence[str]:
        wanted = [name for name in ("random", "perfect") if name in self.opponents()]
        return [name for name in wanted if name not in self.evaluation_opponents()]

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        metrics = {}
        if scores := [episode.score for episode in episodes if episode.opponent == "random"]:
            metrics["wins"] = fmean(score > 0 for score in scores)
            metrics["draws"] = fmean(score == 0 for score in scores)
            metrics["losses"] = fmean(score < 0 for score in scores)
        if scores := [episode.score for episode in episodes if episode.opponent == "perfect"]:
            metrics["losses_vs_perfect"] = fmean(score < 0 for score in scores)
        return metrics

    def situations(self) -> dict[str, Messages]:
        text = load(self.name)
        return {
            key: Dialogue(text.rules()).ask(text.position(state, state.current_player()))
            for key, state in self._kuhn_states().items()
        }

    def policy_metrics(self, probs: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        """Return the exploitability in Kuhn poker. An illegal answer counts as a check or fold."""
        from open_spiel.python.algorithms.exploitability import exploitability
        from open_spiel.python.policy import TabularPolicy

        text = load(self.name)
        policy = TabularPolicy(text.game)
        for key, state in self._kuhn_states().items():
            legal = legal_moves(text, state, state.current_player())
            bet = sum(p for answer, p in probs[key].items() if legal.get(read(legal, answer) or ""))
            policy.policy_for_key(key)[:] = 1 - bet, bet
        return {"exploitability": float(exploitability(text.game, policy))}

    def _kuhn_states(self) -> dict[str, Any]:
        """Return one state for each information set of Kuhn poker.

        Return none in a conversation, where the prompts are worded differently.
        """
        if self.kind != "kuhn_poker" or self.conversation:
            return {}
        states = _decisions(load(self.name).game.new_initial_state())
        return {state.information_state_string(): state for state in states}
