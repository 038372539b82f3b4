"""Your own rows with a prompt, from --data: a file, or a dataset's name."""

from playtune import DatasetGame

__all__ = ["DatasetGame"]
