"""Estimates each legal move's value by playouts: random games that begin with that move.

This uses search as a teacher. A copy of a match keeps its hidden cards, so one playout may favour a
move that the player could not have known to be good. Only the mean over many deals is right, so the
loss is linear in these values.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import numpy as np

from playtune.config.settings import GRPO
from playtune.games.random_play import RandomPlay
from playtune.games.types import Episode, Game, Turn
from playtune.games.visits import Visit, visits_in
from playtune.models.samples import Ids
from playtune.training.advantages import Array, discounted, group_advantages
from playtune.utils.seeds import derive_seed

PositionKey = tuple[Ids, tuple[str, ...]]
"""A prompt and its legal answers."""


def position_of(turn: Turn) -> PositionKey:
    return turn.prompt_ids, turn.legal.texts if turn.legal else ()


def value_moves(
    game: Game,
    stage: GRPO,
    matches: Sequence[Sequence[Episode]],
    learners: Sequence[Sequence[int]],
    reward: Callable[[list[Episode]], Array],
    seed: int,
) -> dict[PositionKey, Array]:
    """Return each move's value minus its position's mean, scaled if the stage scales advantages.

    `reward` returns an array of episodes x rounds. A position's playouts are spread over its visits
    in turn. All of its moves are played out with the same random seeds.
    """
    visits: dict[PositionKey, list[Visit]] = defaultdict(list)
    for match, seats in zip(matches, learners, strict=True):
        for visit in visits_in(game, match, seats):
            if visit.turn.legal:
                visits[position_of(visit.turn)].append(visit)
    play, advantages = RandomPlay.of(game), dict[str | None, dict[PositionKey, Array]]()
    for number, (key, position_visits) in enumerate(visits.items()):
        moves, first_seed = key[1], derive_seed(seed, number)
        starts = list(islice(cycle(position_visits), stage.playouts))
        episodes = [
            visit.play_out(play, move, first_seed + playout)
            for move in moves
            for playout, visit in enumerate(starts)
        ]
        returns = discounted(reward(episodes), stage.discount)
        rounds = np.minimum([visit.table.round for visit in starts], returns.shape[1] - 1)
        by_move = returns.reshape(len(moves), len(starts), -1)[:, np.arange(len(starts)), rounds]
        advantage = group_advantages(by_move.mean(axis=1)[None], "none")[0]
        advantages.setdefault(position_visits[0].episode.game, {})[key] = advantage
    return {
        key: advantage
        for of_game in advantages.values()
        for key, advantage in _scaled(of_game, stage).items()
    }


def _scaled(advantages: dict[PositionKey, Array], stage: GRPO) -> dict[PositionKey, Array]:
    """Divide the advantages of all positions by one root mean square.

    If each position had its own scale, its loss would not be linear in its values.
    """
    spread = float(np.sqrt(np.mean([np.mean(advantage**2) for advantage in advantages.values()])))
    scale = spread if spread and stage.advantage_scale != "none" else 1.0
    return {key: advantage / scale for key, advantage in advantages.items()}
