"""A served model in the place of a backend, for the final games. It can play, but not train."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from playtune.config.settings import ModelSpec
from playtune.games.served_player import ServedPlayer
from playtune.games.types import Turn
from playtune.utils.served import ServedModel, served_model

_TOLERATED = 0.05  # With more refusals, the score would measure the server.


@dataclass(frozen=True)
class ServedBackend:
    spec: ModelSpec
    frozen = None

    @cached_property
    def model(self) -> ServedModel:
        """Return a client of its own, which counts only this backend's refusals."""
        named = served_model(self.spec.model)
        return ServedModel(named.url, named.model)

    @contextmanager
    def players(
        self, temperature: float, adapters: Sequence[object]
    ) -> Iterator[list[ServedPlayer]]:
        yield [ServedPlayer(self.model, temperature, self.spec.max_answer_tokens) for _ in adapters]
        self.model.require_few_refusals(_TOLERATED)

    def as_turn(self, text: str) -> Turn:
        return Turn([], text)
