"""One GRPO step's experience: play, judge, and turn the answers into rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from playtune.backends.base import Backend
from playtune.config.settings import GRPO
from playtune.games.loop import play
from playtune.games.rewards import Reward
from playtune.games.types import Episode, Game, Turn
from playtune.model.rows import Row
from playtune.seeds import derive_seed, seed_globals
from playtune.training.advantages import Array, flat_groups, group_advantages


@dataclass(frozen=True)
class Rollout:
    """The arrays are groups x answers, in the order of `episodes`."""

    stage: GRPO
    episodes: list[Episode]
    rewards: dict[str, Array]
    total: Array

    @property
    def groups(self) -> list[list[Episode]]:
        size = self.total.shape[1]
        return [self.episodes[first : first + size] for first in range(0, len(self.episodes), size)]

    def groups_with_advantages(self) -> NDArray[np.bool_]:
        """Those in which an answer that gets loss is better or worse than the rest."""
        kept = [any(map(self._gets_loss, episode.turns)) for episode in self.episodes]
        advantages = group_advantages(self.total, "none") * np.reshape(kept, self.total.shape)
        return np.asarray(advantages.any(axis=1))

    def _gets_loss(self, turn: Turn) -> bool:
        return not (turn.truncated and self.stage.mask_truncated)

    def rows(self) -> list[Row]:
        """Every turn that gets loss, with the advantage of its episode."""
        advantages = group_advantages(self.total, self.stage.advantage_scale)
        return [
            Row(turn.prompt_ids, turn.answer_ids, float(advantage), turn.sampler_logprobs)
            for episode, advantage in zip(self.episodes, advantages.flat, strict=True)
            for turn in episode.turns
            if self._gets_loss(turn)
        ]

    def scalars(self) -> dict[str, float]:
        turns = [turn for episode in self.episodes for turn in episode.turns]
        values = {
            "rollout/reward/mean": self.total.mean(),
            "rollout/reward/std": self.total.std(),
            "rollout/score/mean": np.mean([episode.score for episode in self.episodes]),
            "rollout/valid": np.mean([episode.valid for episode in self.episodes]),
            "rollout/flat_groups": flat_groups(self.total).mean(),
            "rollout/length/mean": np.mean([len(turn.answer_ids) for turn in turns]),
            "rollout/status/truncated": np.mean([turn.truncated for turn in turns]),
        }
        for name, table in self.rewards.items():
            values[f"rewards/{name}/mean"] = table.mean()
            values[f"rewards/{name}/std"] = table.std()
        return {name: float(value) for name, value in values.items()}


def collect(
    backend: Backend, game: Game, rewards: Sequence[Reward], stage: GRPO, number: int
) -> Rollout:
    """The stage's rollout with this number. A group is one match, answered several times."""
    run_seed, timed = backend.settings.seed, backend.stopwatch.part
    seed_globals(run_seed, stage.name, number)
    # Consecutive seeds, so that a game can deal its kinds of match evenly.
    first = derive_seed(run_seed, stage.name) + number * stage.groups
    seeds = [first + group for group in range(stage.groups) for _ in range(stage.group_size)]
    with timed("sampling"), backend.player(stage.temperature) as player, timed("games"):
        episodes = play(game, "train", seeds, [player], derive_seed(run_seed, stage.name, number))
    with timed("rewards"):
        tables = {each.name: np.reshape(each(episodes), (stage.groups, -1)) for each in rewards}
    total = np.sum([each.weight * tables[each.name] for each in rewards], axis=0)
    return Rollout(stage, episodes, tables, total)
