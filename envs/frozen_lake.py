"""Gymnasium's slippery FrozenLake, on random maps. Reaching the goal in time scores 1."""

import random
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property, lru_cache
from statistics import fmean

from pydantic import Field

from playtune import Dialogue, Episode, Game, Match, Opponent, Outcome, Split, Step

MOVES = ("left", "down", "right", "up")  # The order is that of Gymnasium's actions.
_STEPS = ((0, -1), (1, 0), (0, 1), (-1, 0))
_SPLITS = ("final", "validation", *["train"] * 6)
_RULES = (
    "Cross the lake from S to G, and avoid the holes H. The ice is slippery: a move goes to either "
    "side as often as ahead. Answer left, down, right or up."
)


class Lake:
    """A map, with Gymnasium's table of transitions."""

    def __init__(self, rows: tuple[str, ...]) -> None:
        try:
            from gymnasium.envs.toy_text import FrozenLakeEnv
        except ImportError:
            raise ImportError('Gymnasium is missing. Run: pip install ".[gymnasium]"') from None
        self.rows, self.cells = rows, "".join(rows)
        self.transitions = FrozenLakeEnv(desc=list(rows), is_slippery=True).P
        self._values: list[list[float]] = [[0.0] * len(self.cells)]

    @cached_property
    def views(self) -> list[str]:
        return [self._view(cell) for cell in range(len(self.cells))]

    def _view(self, cell: int) -> str:
        """Return the prompt for a player on this cell.

        The goal, the holes and the walls each have their own words for directions, because a small
        model then learns much faster.
        """
        size = len(self.rows)
        (row, column), goal = divmod(cell, size), divmod(self.cells.index("G"), size)
        way = ["south"] * (goal[0] - row) + ["north"] * (row - goal[0])
        way += ["east"] * (goal[1] - column) + ["west"] * (column - goal[1])
        beside = [(row + down, column + right) for down, right in _STEPS]
        neighbours = [self.rows[r][c] if 0 <= r < size and 0 <= c < size else "" for r, c in beside]
        holes = [move for move, kind in zip(MOVES, neighbours, strict=True) if kind == "H"]
        walls = [side for side, kind in zip("WSEN", neighbours, strict=True) if not kind]
        return " ".join([*self.rows, "\nGoal", *way, "holes", *holes, "walls", *walls])

    def chance(self, cell: int, action: int, moves_left: int) -> float:
        """Return the probability of reaching the goal with this action, then optimal play."""
        while len(self._values) < moves_left:
            cells, left = range(len(self.cells)), len(self._values)
            self._values.append([max(self.chance(c, a, left) for a in range(4)) for c in cells])
        later = self._values[moves_left - 1]
        outcomes = self.transitions[cell][action]
        return sum(p * (reward + later[to]) for p, to, reward, _ in outcomes)


lake_of = lru_cache(maxsize=1024)(Lake)


def draw_map(size: int, ice: float, rng: random.Random) -> tuple[str, ...]:
    """Draw a random map. As in RAGEN, the start and goal can be anywhere that a path connects."""
    while True:
        cells = rng.choices("FH", [ice, 1 - ice], k=size * size)
        start, goal = rng.sample(range(len(cells)), 2)
        cells[start], cells[goal] = "S", "G"
        reached = [divmod(start, size)]
        for row, column in reached:
            for r, c in ((row + down, column + right) for down, right in _STEPS):
                is_safe = 0 <= r < size and 0 <= c < size and cells[r * size + c] != "H"
                reached += [(r, c)] * (is_safe and (r, c) not in reached)
        if divmod(goal, size) in reached:
            return tuple("".join(cells[row * size :][:size]) for row in range(size))


class Crossing(Match):
    def __init__(self, lake: Lake, moves: int, rng: random.Random) -> None:
        self.lake, self.moves_left, self._rng = lake, moves, rng
        self.cell = lake.cells.index("S")

    def begin(self) -> Step:
        return Step({0: Dialogue(_RULES).ask(self.lake.views[self.cell])}, choices={0: MOVES})

    def step(self, moves: Mapping[int, str]) -> Step:
        if (move := moves[0].strip().strip(".").lower()) not in MOVES:
            return self._end("named no direction", valid=False)
        outcomes = self.lake.transitions[self.cell][MOVES.index(move)]
        [(_, self.cell, reward, is_over)] = self._rng.choices(outcomes, [o[0] for o in outcomes])
        self.moves_left -= 1
        if is_over:
            return self._end("reached the goal" if reward else "fell into a hole", reward)
        return self.begin() if self.moves_left else self._end("ran out of moves")

    def _end(self, action: str, score: float = 0, valid: bool = True) -> Step:
        unit = " ".join(self.lake.rows)
        return Step(outcomes={0: Outcome(score=score, valid=valid, action=action, unit=unit)})

    def copy(self, rng: random.Random) -> "Crossing":
        other = copy(self)
        other._rng = rng
        return other

    def chances(self) -> list[float]:
        return [self.lake.chance(self.cell, action, self.moves_left) for action in range(4)]


def expert(match: Crossing, seat: int, rng: random.Random) -> str:
    return MOVES[(chances := match.chances()).index(max(chances))]


class FrozenLake(Game):
    size: int = Field(default=4, ge=4, le=16)
    ice: float = Field(default=0.8, ge=0.5, le=0.95)
    """The probability that a cell is not a hole."""
    moves: int = Field(default=10, ge=1, le=200)

    def match(self, split: Split, seed: int) -> Crossing:
        """Draw a map of this split. Its holes and goal decide the split, wherever the start is."""
        rng = random.Random(f"{split} {seed}")
        while True:
            rows = draw_map(self.size, self.ice, rng)
            if random.Random("".join(rows).replace("S", "F")).choice(_SPLITS) == split:
                return Crossing(lake_of(rows), self.moves, rng)

    def opponents(self) -> dict[str, Opponent]:
        return {"expert": expert}

    def best_score(self) -> float:
        return 1.0

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Return the success rate, and the exact rate of optimal play on the same maps."""
        best = (max(self.match(episode.split, episode.seed).chances()) for episode in episodes)
        return {
            "success": fmean(episode.score for episode in episodes),
            "best_success": fmean(best),
        }
