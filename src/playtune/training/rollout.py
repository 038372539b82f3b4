"""One GRPO step's experience, and the rows that it becomes."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from playtune.config.settings import GRPO, SECOND
from playtune.games.types import Episode, Turn
from playtune.model.rows import Ids, Row
from playtune.training.advantages import Array, flat_groups, group_advantages, scaled


@dataclass(frozen=True)
class Rollout:
    """The learners' episodes. The arrays are groups x answers; each seat has groups of its own."""

    stage: GRPO
    episodes: list[Episode]
    rewards: dict[str, Array]
    total: Array
    number: int = 0
    advantages: Array | None = None
    """Episodes x rounds, not yet scaled. Without it, episodes are held against their group."""
    baselines: list[float] | None = None
    value_targets: list[tuple[Ids, float]] = field(default_factory=list)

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

    def rows(self, adapter: str | None = None) -> list[Row]:
        """Each turn of this adapter's that gets loss, with the advantage of its round."""
        raw = group_advantages(self.total, "none") if self.advantages is None else self.advantages
        by_group = scaled(raw.reshape(len(self.total), -1), self.stage.advantage_scale)
        # After the estimator: alignment would take a penalty among the rewards for useful spite.
        validity = np.reshape([float(each.valid) for each in self.episodes], self.total.shape)
        penalties = self.stage.invalid_penalty * group_advantages(validity, "none")
        by_episode = by_group.reshape(self.total.size, -1) + penalties.reshape(-1, 1)
        turns = [
            (turn, float(own[min(turn.round, len(own) - 1)]), each.valid)
            for each, own in zip(self.episodes, by_episode, strict=True)
            if (SECOND if each.opponent == SECOND and each.seat else None) == adapter
            for turn in each.turns
            if self._gets_loss(turn)
        ]
        # Junk is the most surprising answer of all, so only valid episodes share in the bonus.
        advantages = np.array([advantage for _, advantage, _ in turns])
        if weight := self.stage.entropy_weight_at(self.number):
            valid = [index for index, (_, _, is_valid) in enumerate(turns) if is_valid]
            advantages[valid] += weight * _surprises([turns[index][0] for index in valid])
        return [
            Row(turn.prompt_ids, turn.answer_ids, float(advantage), turn.sampler_logprobs)
            for (turn, _, _), advantage in zip(turns, advantages, strict=True)
        ]

    def scalars(self) -> dict[str, float]:
        rows = [sum(map(self._gets_loss, episode.turns)) for episode in self.episodes]
        values = {
            "rollout/reward/mean": self.total.mean(),
            "rollout/reward/std": self.total.std(),
            "rollout/flat_groups": flat_groups(self.total).mean(),
            "data/attempted/episodes": len(rows),
            "data/accepted/episodes": np.count_nonzero(rows),
            "data/truncated/episodes": np.mean(
                [any(turn.truncated for turn in each.turns) for each in self.episodes]
            ),
            "data/chunks_per_record/episodes": np.mean(rows),
        }
        for name, table in self.rewards.items():
            values[f"rewards/{name}/mean"] = table.mean()
            values[f"rewards/{name}/std"] = table.std()
        return episode_scalars(self.episodes) | {name: float(v) for name, v in values.items()}


def episode_scalars(episodes: list[Episode]) -> dict[str, float]:
    turns = [turn for episode in episodes for turn in episode.turns]
    values = {
        "score/mean": fmean(episode.score for episode in episodes),
        "valid": fmean(episode.valid for episode in episodes),
        "length/mean": fmean([len(turn.answer_ids) for turn in turns] or [0]),
        "turns/mean": len(turns) / len(episodes),
        "entropy": -fmean([each for turn in turns for each in turn.sampler_logprobs] or [0]),
        "status/truncated": fmean([turn.truncated for turn in turns] or [0]),
        "status/outgrown": fmean(episode.outgrown for episode in episodes),
    }
    for name in sorted({episode.opponent for episode in episodes if episode.opponent}):
        values[f"score/vs_{name}"] = fmean(e.score for e in episodes if e.opponent == name)
    return {f"rollout/{name}": value for name, value in values.items()}


def _surprises(turns: list[Turn]) -> Array:
    """As advantages, these give the gradient of the entropy. Answers to one prompt are compared
    with each other, and one that is alone with all the rest.
    """
    surprises = np.array([-sum(turn.sampler_logprobs) for turn in turns], dtype=float)
    alike = defaultdict(list)
    for index, turn in enumerate(turns):
        alike[turn.prompt_ids].append(index)
    bonuses: Array = surprises - (surprises.mean() if turns else 0)
    for indices in alike.values():
        if len(indices) > 1:
            bonuses[indices] = group_advantages(surprises[None, indices], "none")[0]
    return bonuses
