"""Values each legal move by matches of random play that begin with it. This is search as a teacher.

A copy of a match knows its hidden cards, so one playout may favour a move that the seat could not
have known to be good. Only the mean over many deals is right, and the loss is linear in it.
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
    """Return each move's lead over its position's mean, scaled as the stage's advantages are.

    `reward` gives episodes x rounds. A position's playouts are dealt round its visits, and all of
    its moves meet the same luck.
    """
    visits: dict[PositionKey, list[Visit]] = defaultdict(list)
    for match, seats in zip(matches, learners, strict=True):
        for visit in visits_in(game, match, seats):
            if visit.turn.legal:
                visits[position_of(visit.turn)].append(visit)
    play, leads = RandomPlay.of(game), dict[str | None, dict[PositionKey, Array]]()
    for number, (key, own) in enumerate(visits.items()):
        moves, first = key[1], derive_seed(seed, number)
        dealt = list(islice(cycle(own), stage.playouts))
        episodes = [
            visit.play_out(play, move, first + playout)
            for move in moves
            for playout, visit in enumerate(dealt)
        ]
        returns = discounted(reward(episodes), stage.discount)
        rounds = np.minimum([visit.table.round for visit in dealt], returns.shape[1] - 1)
        by_move = returns.reshape(len(moves), len(dealt), -1)[:, np.arange(len(dealt)), rounds]
        lead = group_advantages(by_move.mean(axis=1)[None], "none")[0]
        leads.setdefault(own[0].episode.game, {})[key] = lead
    return {key: lead for own in leads.values() for key, lead in _scaled(own, stage).items()}


def _scaled(leads: dict[PositionKey, Array], stage: GRPO) -> dict[PositionKey, Array]:
    """All positions share one scale. With a scale of its own, a position's loss is not linear."""
    spread = float(np.sqrt(np.mean([np.mean(lead**2) for lead in leads.values()])))
    scale = spread if spread and stage.advantage_scale != "none" else 1.0
    return {key: lead / scale for key, lead in leads.items()}
