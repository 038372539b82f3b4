"""Loads a run, an adapter, a model or a served model, only to let it play."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from playtune.config.settings import Settings
from playtune.games.loop import Player
from playtune.models.backends import import_stack, load_backend
from playtune.models.backends.precision import with_precision
from playtune.models.backends.served import ServedBackend
from playtune.utils.served import is_served


@contextmanager
def players_of(
    settings: Settings, temperature: float, seats: int = 1
) -> Iterator[Sequence[Player]]:
    """Yield the model's player for each seat. A seat has its own adapter if it was trained so."""
    if is_served(settings.model):
        with ServedBackend(settings).players(temperature, [None]) as served:
            yield served * seats
        return
    with tempfile.TemporaryDirectory(prefix="playtune-") as scratch:
        import_stack(settings, Path(scratch))
        from playtune.storage.checkpoints import read_seats

        backend = load_backend(with_precision(settings), Path(scratch))
        others = read_seats(backend, Path(settings.adapter)) if settings.adapter else {}
        with backend.players(temperature, [None, *others.values()]) as players:
            yield [*players, *[players[0]] * seats][:seats]
