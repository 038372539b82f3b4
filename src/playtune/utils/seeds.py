"""Seeds that depend only on what they are for, never on what ran before."""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def derive_seed(*purpose: int | str) -> int:
    """A 31-bit seed, which every library here accepts."""
    digest = hashlib.sha256(repr(purpose).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def seed_globals(*purpose: int | str) -> None:
    """For games and rewards that draw from the global generators, which a resume would not keep."""
    seed = derive_seed("globals", *purpose)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


class OwnRandomness:
    """A match's own state of Python's and NumPy's global generators, for code that draws there."""

    def __init__(self, *purpose: int | str) -> None:
        self.seed = derive_seed("match", *purpose)
        self._state: tuple[Any, Any] | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        import numpy

        outer = random.getstate(), numpy.random.get_state()
        if self._state:
            random.setstate(self._state[0])
            numpy.random.set_state(self._state[1])
        else:
            random.seed(self.seed)
            numpy.random.seed(self.seed)
        try:
            yield
        finally:
            self._state = random.getstate(), numpy.random.get_state()
            random.setstate(outer[0])
            numpy.random.set_state(outer[1])
