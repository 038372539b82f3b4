"""A served model in the place of a backend, for the final games. It can play, but not train."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from playtune.config.settings import ModelSpec
from playtune.games.served_player import ServedPlayer
from playtune.games.types import Turn
from playtune.utils.served import served_model


@dataclass(frozen=True)
class ServedBackend:
    spec: ModelSpec
    frozen = None

    @contextmanager
    def players(
        self, temperature: float, adapters: Sequence[object]
    ) -> Iterator[list[ServedPlayer]]:
        model = served_model(self.spec.model)
        yield [ServedPlayer(model, temperature, self.spec.max_answer_tokens) for _ in adapters]

    def as_turn(self, text: str) -> Turn:
        return Turn([], text)
