"""Seeds that depend only on what they are for, never on what ran before."""

import hashlib


def derive_seed(*purpose: int | str) -> int:
    """A 31-bit seed, which every library here accepts."""
    digest = hashlib.sha256(repr(purpose).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1
