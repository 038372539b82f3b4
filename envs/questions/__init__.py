"""Questions from your own file or a dataset, or generated sums, with their answers checked."""

from .answers import final_text
from .checking import is_one_number, judge
from .game import Questions

__all__ = ["Questions", "final_text", "is_one_number", "judge"]
