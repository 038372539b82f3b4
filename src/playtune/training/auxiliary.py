"""What a GRPO stage keeps besides the live adapter: other adapters, baselines, tasks to replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from playtune.config.settings import GRPO, POOL, SECOND, seat_name
from playtune.models.backends.base import Backend
from playtune.models.weights import Seats, Weights
from playtune.training.critic import Critic
from playtune.training.drafting import Drafting
from playtune.utils.seeds import derive_seed

MOST_REPLAYS = 4  # The limit stops a task whose reward is only noise from being replayed for ever.
_REMEMBERED_STEPS = 8


class AuxiliaryAdapters:
    """Holds a stage's other adapters outside PEFT.

    Each is swapped in for the live one when used.
    """

    def __init__(
        self, backend: Backend, stage: GRPO, seats: int = 2, earlier: Seats | None = None
    ) -> None:
        self._backend, self._stage = backend, stage
        self.trained: dict[str, Weights] = {}
        """The other adapters and the value head that the optimizer trains, by name."""
        self.pool = [backend.snapshot()] if POOL in stage.opponents else []
        self.baselines: list[float] = []
        self.replay = Replay()
        self.drafting = Drafting(backend, stage.temperature)
        self.critic: Critic | None = None
        self.seats: Seats = {
            seat: self._add(seat_name(seat), (earlier or {}).get(seat, backend.live))
            for seat in range(1, seats)
            if SECOND in stage.opponents
        }
        if stage.critic:
            adapter = self._add("critic", backend.live)
            self.critic = Critic(backend, adapter, self._add("head", Critic.fresh_head(backend)))

    def _add(self, name: str, weights: Weights) -> Weights:
        device = self._backend.model.device
        self.trained[name] = {
            key: torch.nn.Parameter(weight.detach().to(device, copy=True))
            for key, weight in weights.items()
        }
        return self.trained[name]

    def snapshot_for(self, number: int) -> Weights:
        """Return the snapshot from the opponent pool that rollout `number` plays against.

        A whole rollout uses one snapshot, because each further adapter costs one more sampler call
        in every turn.
        """
        seed = derive_seed(self._backend.spec.seed, self._stage.name, POOL, number)
        return self.pool[seed % len(self.pool)]

    def after_rollout(
        self, number: int, baselines: list[float] | None, teaches: Mapping[int, bool]
    ) -> None:
        self.baselines = baselines or self.baselines
        self.replay = self.replay.after(self._stage, teaches)
        if self.pool and number and number % self._stage.snapshot_every == 0:
            self.pool = [*self.pool, self._backend.snapshot()][-self._stage.pool_size :]

    def state_dict(self) -> dict[str, Any]:
        trained = {
            name: {key: parameter.detach() for key, parameter in weights.items()}
            for name, weights in self.trained.items()
        }
        return {
            "trained": trained,
            "pool": self.pool,
            "baselines": self.baselines,
            "replay": vars(self.replay),
            "drafting": self.drafting.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pool, self.baselines = state["pool"], state["baselines"]
        self.replay = Replay(**state["replay"])
        self.drafting.load_state_dict(state["drafting"])
        for name, weights in self.trained.items():
            for key, parameter in weights.items():
                parameter.copy_(state["trained"][name][key])


@dataclass(frozen=True)
class Replay:
    """Chooses each rollout's tasks, and replays tasks that gave a learning signal.

    When groups have equal rewards, the next rollout fills as large a share of its batch with
    replayed tasks, up to `replay_share`. DAPO's dynamic sampling would instead sample again until
    the batch is full, at several times the cost.
    """

    due: tuple[tuple[int, int], ...] = ()
    """The seeds that the next rollout replays, each with the number of times it has been played."""
    waiting: tuple[tuple[int, int], ...] = ()
    replayed: int = 0

    def seeds(self, first: int, number: int, groups: int) -> list[int]:
        """Return the seeds of rollout `number`: new seeds first, then the replayed ones.

        New seeds are consecutive, so that kinds of match, seats and opponents come up evenly.
        """
        start = first + number * groups - self.replayed
        return [*range(start, start + groups - len(self.due)), *(seed for seed, _ in self.due)]

    def after(self, stage: GRPO, teaches: Mapping[int, bool]) -> "Replay":
        """Return the replay state after a rollout.

        `teaches` maps each seed of the rollout to whether its answers differed in rank.
        """
        if not (stage.replay_share and stage.learns_within_groups):
            return self
        played = {seed: dict(self.due).get(seed, 0) + 1 for seed in teaches}
        again = [
            (seed, times)
            for seed, times in played.items()
            if teaches[seed] and times <= MOST_REPLAYS
        ]
        waiting = (*self.waiting, *again)[-_REMEMBERED_STEPS * stage.groups :]
        new = [teaches[seed] for seed, times in played.items() if times == 1]
        slots = int(min(new.count(False) / len(new), stage.replay_share) * stage.groups)
        return Replay(waiting[:slots], waiting[slots:], self.replayed + len(self.due))
