"""The wording of each game's rules, positions and moves. A seat sees only what it may know."""

from typing import Any


class Text:
    """The default wording, which uses OpenSpiel's own strings."""

    def __init__(self, game: Any) -> None:
        self.game = game

    def rules(self) -> str:
        return (
            f"You are playing {self.game.get_type().long_name}. Answer with one legal move alone."
        )

    def position(self, state: Any, seat: int) -> str:
        kind = self.game.get_type()
        if kind.information == type(kind.information).PERFECT_INFORMATION:
            seen = str(state)
        elif kind.provides_information_state_string:
            seen = state.information_state_string(seat)
        else:
            seen = state.observation_string(seat)
        return f"You are player {seat}.\n{seen.rstrip()}\n{self.legal(state, seat)}"

    def move(self, state: Any, seat: int, action: int) -> str:
        return str(state.action_to_string(seat, action))

    def legal(self, state: Any, seat: int) -> str:
        moves = (self.move(state, seat, action) for action in state.legal_actions(seat))
        return f"Legal moves: {' | '.join(moves)}"


class TicTacToe(Text):
    """Tic-tac-toe with a separate token for each pair of a cell and its owner.

    Each seat sees the board from its own side, as "mine" and "theirs".
    """

    CELLS = "ABCDEFGHI"

    def rules(self) -> str:
        return "Tic-tac-toe, with the rows ABC, DEF and GHI. Answer with the letter of a free cell."

    def position(self, state: Any, seat: int) -> str:
        history = state.history()
        mine = [self.CELLS[action] for action in sorted(history[seat::2])]
        theirs = [self.CELLS[action].lower() for action in sorted(history[1 - seat :: 2])]
        return " ".join(["Mine", *mine, "theirs", *theirs])

    def move(self, state: Any, seat: int, action: int) -> str:
        return self.CELLS[action]


class TicTacToeGrid(TicTacToe):
    """Tic-tac-toe drawn as a grid, which a small model learns far more slowly."""

    CELLS = "abcdefghi"

    def rules(self) -> str:
        return "Tic-tac-toe. You are X; three in a row wins. Answer with the letter of a free cell."

    def position(self, state: Any, seat: int) -> str:
        cells = list(self.CELLS)
        for number, action in enumerate(state.history()):
            cells[action] = "X" if number % 2 == seat else "O"
        return "\n".join(" ".join(cells[first : first + 3]) for first in (0, 3, 6))


class KuhnPoker(Text):
    def rules(self) -> str:
        return (
            "Kuhn poker. You and your opponent each put in 1 chip and get a different card of "
            "Jack, Queen and King. A bet or a call is 1 more chip. The higher card wins the pot, "
            "unless its holder folds. Answer with one legal move alone."
        )

    def position(self, state: Any, seat: int) -> str:
        cards = state.history()[:2]
        bets = state.history()[2:]
        story = [
            f"{'You' if number % 2 == seat else 'They'} {'bet' if action else 'checked'}."
            for number, action in enumerate(bets)
        ]
        card = ("Jack", "Queen", "King")[cards[seat]]
        return " ".join(
            [f"Your card: {card}.", *(story or ["You act first."]), self.legal(state, seat)]
        )

    def move(self, state: Any, seat: int, action: int) -> str:
        faces_bet = any(state.history()[2:])
        return str((("fold", "call") if faces_bet else ("check", "bet"))[action])


class Nim(Text):
    def rules(self) -> str:
        result = "loses" if self.game.get_parameters()["is_misere"] else "wins"
        return (
            f"Nim. Take any number of stones from one pile. Whoever takes the last stone {result}. "
            "Answer in this form: take 2 from pile 3"
        )

    def position(self, state: Any, seat: int) -> str:
        sizes = str(state).partition(":")[2].split()
        return "\n".join(f"Pile {number} has {size}." for number, size in enumerate(sizes, 1))

    def move(self, state: Any, seat: int, action: int) -> str:
        take, pile = divmod(action, len(self.game.get_parameters()["pile_sizes"].split(";")))
        return f"take {take + 1} from pile {pile + 1}"


TEXTS: dict[str, type[Text]] = {"tic_tac_toe": TicTacToe, "kuhn_poker": KuhnPoker, "nim": Nim}
