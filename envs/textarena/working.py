"""The games of TextArena 0.7.4 that work offline, as tests/manual/outside.py finds them."""

WITH_RANDOM: list[str] = []
WITHOUT_RANDOM: list[str] = []
CHOICES = sorted([*WITH_RANDOM, *WITHOUT_RANDOM])
