"""Derives seeds that depend only on their purpose, and never on what ran before."""

import hashlib
import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def derive_seed(*purpose: int | str) -> int:
    """Hash `purpose` to a 31-bit seed, which every library that playtune uses accepts."""
    digest = hashlib.sha256(repr(purpose).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def seed_globals(*purpose: int | str) -> None:
    """Seed the global generators of Python, NumPy and torch.

    Games and rewards may draw from these generators, and resuming does not restore their state.
    """
    seed = derive_seed("globals", *purpose)
    random.seed(seed)
    _Fresh.base, _Fresh.counts = seed, Counter()
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


class _Fresh:
    base, counts = random.SystemRandom().getrandbits(64), Counter[int]()


def fresh_seed(purpose: str) -> int:
    """Return a new seed at each call, in a sequence that `seed_globals` and `purpose` determine.

    Unlike a global generator, this gives the same seeds in whatever order threads ask for them.
    """
    _Fresh.counts[key := derive_seed(purpose)] += 1
    return derive_seed(_Fresh.base, key, _Fresh.counts[key])


class OwnRandomness:
    """A separate state of Python's and NumPy's global random generators, for one match."""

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
