"""Whatever a stage keeps beside the live adapter: other adapters, old snapshots and baselines."""

from typing import Any

import torch

from playtune.backends.base import Backend, Weights
from playtune.config.settings import GRPO, POOL, SECOND
from playtune.seeds import derive_seed
from playtune.training.critic import Critic


class Cast:
    """The other adapters stay outside PEFT, and take turns in the live one's place."""

    def __init__(self, backend: Backend, stage: GRPO, second: Weights | None = None) -> None:
        self._backend, self._stage = backend, stage
        self.trained: dict[str, Weights] = {}
        """Parameters for the optimizer."""
        self.pool = [backend.snapshot()] if POOL in stage.opponents else []
        self.baselines = [0.0, 0.0]
        self.critic: Critic | None = None
        if SECOND in stage.opponents:
            self._add(SECOND, second or backend.live)
        if stage.critic:
            adapter = self._add("critic", backend.live)
            self.critic = Critic(backend, adapter, self._add("head", Critic.fresh_head(backend)))

    def _add(self, name: str, weights: Weights) -> Weights:
        device = self._backend.model.device
        self.trained[name] = {
            key: torch.nn.Parameter(each.detach().to(device, copy=True))
            for key, each in weights.items()
        }
        return self.trained[name]

    def snapshot_for(self, number: int) -> Weights:
        """One for a whole rollout, since each further adapter costs a sampler call a turn."""
        seed = derive_seed(self._backend.settings.seed, self._stage.name, POOL, number)
        return self.pool[seed % len(self.pool)]

    def after_rollout(self, number: int, baselines: list[float] | None) -> None:
        self.baselines = baselines or self.baselines
        if self.pool and number and number % self._stage.snapshot_every == 0:
            self.pool = [*self.pool, self._backend.snapshot()][-self._stage.pool_size :]

    def carried(self) -> dict[str, Any]:
        trained = {
            name: {key: each.detach() for key, each in own.items()}
            for name, own in self.trained.items()
        }
        return {"trained": trained, "pool": self.pool, "baselines": self.baselines}

    @torch.no_grad()
    def take_up(self, carried: dict[str, Any]) -> None:
        self.pool, self.baselines = carried["pool"], carried["baselines"]
        for name, own in self.trained.items():
            for key, each in own.items():
                each.copy_(carried["trained"][name][key])
