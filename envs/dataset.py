"""Your own dataset of prompts, from --data FILE_OR_NAME."""

from playtune import DatasetGame

__all__ = ["DatasetGame"]
