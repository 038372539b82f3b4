"""A rollout: the matches of one step with their rewards, and the samples that they give."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np

from playtune.config.settings import GRPO, SECOND, seat_name
from playtune.games.trl_style import RewardLog
from playtune.games.types import Episode, Turn
from playtune.models.samples import Ids, Sample
from playtune.training.advantages import (
    Advantages,
    Array,
    Mask,
    against_positions,
    discounted,
    finish_episodes,
    finish_turns,
    flat_groups,
    group_advantages,
)
from playtune.training.critic import TurnIndex
from playtune.training.matches import Matches, Rewards, is_judged
from playtune.training.playouts import PositionKey, position_of
from playtune.training.positions import Position, legal_mass, positions_in


@dataclass(frozen=True)
class Rollout:
    """The episodes of the seats that learn, with their rewards and advantages.

    Arrays are groups x answers unless stated otherwise. Each seat has its own groups.
    """

    stage: GRPO
    episodes: list[Episode]
    rewards: dict[str, Array]
    """Each reward's unweighted values, with NaN where the reward does not apply."""
    total: Array
    number: int = 0
    advantages: Array | None = None
    """Unscaled advantages, as episodes x rounds. If None, the baseline is each group's mean."""
    baselines: list[float] | None = None
    value_targets: list[tuple[Ids, float]] = field(default_factory=list)
    log: RewardLog = field(default_factory=RewardLog)
    explained_variance: float | None = None
    weights: dict[str, float] = field(default_factory=dict)
    """The weight of each of the stage's rewards. The length penalty is not one of them."""
    returns: Array | None = None
    """The discounted sum of the rewards from each round on, as episodes x rounds."""
    move_values: dict[PositionKey, Array] = field(default_factory=dict)
    """Each legal move's advantage, as estimated by playouts."""

    @classmethod
    def of_learners(
        cls,
        stage: GRPO,
        number: int,
        matches: Matches,
        rewards: Rewards,
        advantages: Advantages,
        valued: Mapping[TurnIndex, Ids],
        explained_variance: float | None = None,
    ) -> Self:
        ours = [
            i for i, (match, seat) in enumerate(rewards.places) if seat in matches.learners[match]
        ]
        places = [rewards.places[index] for index in ours]

        extras = {
            name: [values[index] for index in ours]
            for name, values in rewards.log.extras.items()
            if len(values) == len(rewards.places)
        }

        def by_group(table: Array) -> Array:
            return np.asarray(table.sum(axis=1).reshape(-1, stage.group_size))

        return cls(
            stage,
            [matches.episodes[match][seat] for match, seat in places],
            {name: by_group(table[ours]) for name, table in rewards.parts.items()},
            by_group(np.array([rewards.total[place] for place in places])),
            number,
            np.array([advantages.by_round[place] for place in places]),
            advantages.baselines,
            [(prompt, float(advantages.value_targets[place])) for place, prompt in valued.items()],
            replace(rewards.log, extras=extras),
            explained_variance,
            rewards.weights,
            discounted(np.array([rewards.total[place] for place in places]), stage.discount),
        )

    @property
    def groups(self) -> list[list[Episode]]:
        size = self.total.shape[1]
        return [self.episodes[first : first + size] for first in range(0, len(self.episodes), size)]

    @cached_property
    def earned(self) -> Array:
        """The weighted sum of the rewards alone, without any penalty or bonus.

        An answer that no reward applies to gets its group's mean, so its advantage is zero.
        """
        if not self.weights:
            return self.total
        tables = [weight * self.rewards[name] for name, weight in self.weights.items()]
        sums, judged = np.nansum(tables, axis=0), is_judged(tables)
        means = sums.sum(axis=1) / np.maximum(judged.sum(axis=1), 1)
        return np.asarray(np.where(judged, sums, means[:, None]))

    def groups_with_signal(self) -> Mask:
        """Mark the groups in which the rewards alone give a trained answer a non-zero advantage."""
        return self._has_advantages(self.earned)

    def groups_with_valued_moves(self) -> Mask:
        """Mark the groups that reached a position where playouts valued the moves differently."""
        informative = {key for key, values in self.move_values.items() if values.any()}
        reached = (
            {position_of(turn) for episode in group for turn in episode.turns}
            for group in self.groups
        )
        return np.array([not informative.isdisjoint(positions) for positions in reached])

    def groups_with_advantages(self) -> Mask:
        """Mark the groups in which rewards or length penalties give a non-zero advantage."""
        cut = np.reshape([episode.cut_off for episode in self.episodes], self.total.shape)
        is_mixed = cut.any(axis=1) & ~cut.all(axis=1) & self.stage.ranks_cut_off_last
        return np.asarray(self._has_advantages(self.total) | is_mixed)

    def _has_advantages(self, rewards: Array) -> Mask:
        kept = [any(map(self._gets_loss, episode.turns)) for episode in self.episodes]
        advantages = group_advantages(rewards, "none") * np.reshape(kept, rewards.shape)
        return np.asarray(advantages.any(axis=1))

    def teaching_seeds(self) -> dict[int, bool]:
        """Map each seed to whether any seat's group for that seed has a non-zero advantage."""
        by_seed: dict[int, bool] = defaultdict(bool)
        for group, teaches in zip(self.groups, self.groups_with_advantages(), strict=True):
            by_seed[group[0].seed] |= bool(teaches)
        return dict(by_seed)

    def _gets_loss(self, turn: Turn) -> bool:
        return not (turn.truncated and self.stage.mask_truncated)

    def samples(self, adapter: str | None = None) -> list[Sample]:
        """Return a sample for each turn that this adapter decoded freely and is trained on."""
        samples = []
        for turn, advantage in self._turns_with_advantages(adapter):
            end = len(turn.legal.context_ids) - len(turn.prompt_ids) if turn.legal else None
            if ids := turn.answer_ids[:end]:
                samples.append(Sample(turn.prompt_ids, ids, advantage, turn.sampler_logprobs[:end]))
        return samples

    def positions(self, adapter: str | None = None) -> list[Position]:
        """Return each position at which this adapter chose among legal moves."""
        has_any = any(turn.legal for episode in self.episodes for turn in episode.turns)
        return (
            positions_in(self._turns_with_advantages(adapter), self.move_values) if has_any else []
        )

    def _turns_with_advantages(self, adapter: str | None) -> list[tuple[Turn, float]]:
        raw = group_advantages(self.total, "none") if self.advantages is None else self.advantages
        judged = (
            is_judged(self.rewards.values()) if self.rewards else np.ones(self.total.shape, bool)
        )
        places = [
            (index, number, turn)
            for index, episode in enumerate(self.episodes)
            if (seat_name(episode.seat) if episode.opponent == SECOND and episode.seat else None)
            == adapter
            for number, turn in enumerate(episode.turns)
            if self._gets_loss(turn)
        ]
        turns = [(index, turn) for index, _, turn in places]
        columns = [turn.round for _, turn in turns]
        if self.stage.estimator == "position" and self.returns is not None:
            raw = against_positions(raw, self.returns, self.episodes, judged.ravel())
            columns = [number for _, number, _ in places]
        by_group = finish_episodes(self.stage, raw, self.episodes, judged)
        advantages = finish_turns(self.stage, self.number, by_group, self.episodes, turns, columns)
        return [
            (turn, float(advantage)) for (_, turn), advantage in zip(turns, advantages, strict=True)
        ]

    def scalars(self) -> dict[str, float]:
        samples = [sum(map(self._gets_loss, episode.turns)) for episode in self.episodes]
        values = {
            "rollout/reward/mean": self.total.mean(),
            "rollout/reward/std": self.total.std(),
            "rollout/flat_groups": flat_groups(self.total).mean(),
            "data/attempted/episodes": len(samples),
            "data/accepted/episodes": np.count_nonzero(samples),
            "data/truncated/episodes": np.mean([episode.cut_off for episode in self.episodes]),
            "data/chunks_per_record/episodes": np.mean(samples),
        }
        if self.explained_variance is not None:
            values["train/critic_explained_variance"] = self.explained_variance
        for name, table in self.rewards.items():
            if (applied := table[~np.isnan(table)]).size:
                values[f"rewards/{name}/mean"] = applied.mean()
                values[f"rewards/{name}/std"] = applied.std()
        logged = {name: fmean(numbers) for name, numbers in self.log.metrics.items()}
        return (
            logged
            | episode_scalars(self.episodes)
            | {name: float(value) for name, value in values.items()}
        )


def episode_scalars(episodes: list[Episode]) -> dict[str, float]:
    turns = [turn for episode in episodes for turn in episode.turns]
    values = {
        "score/mean": fmean(episode.score for episode in episodes),
        "valid": fmean(episode.valid for episode in episodes),
        "length/mean": fmean([len(turn.answer_ids) for turn in turns] or [0]),
        "turns/mean": len(turns) / len(episodes),
        "entropy": -fmean([logprob for turn in turns for logprob in turn.sampler_logprobs] or [0]),
        "status/truncated": fmean([turn.truncated for turn in turns] or [0]),
        "status/outgrown": fmean(episode.outgrown for episode in episodes),
    }
    if offers := [turn.legal for turn in turns if turn.legal]:
        values["legal_mass"] = legal_mass(turns)
        values["positions"] = len({(offer.context_ids, offer.texts) for offer in offers})
    for name in sorted({episode.opponent for episode in episodes if episode.opponent}):
        values[f"score/vs_{name}"] = fmean(
            episode.score for episode in episodes if episode.opponent == name
        )
    for name in sorted({episode.game for episode in episodes if episode.game}):
        values[f"score/in_{name}"] = fmean(
            episode.score for episode in episodes if episode.game == name
        )
    return {f"rollout/{name}": value for name, value in values.items()}
