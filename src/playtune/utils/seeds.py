"""Seeds that depend only on what they are for, never on what ran before."""

import hashlib
import random
import sys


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
