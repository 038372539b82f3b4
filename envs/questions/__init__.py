"""Questions with checked answers, from your file, a dataset or generated arithmetic."""

from .game import Questions

VERSION = 3

__all__ = ["Questions"]
