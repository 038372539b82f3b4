"""The grader, which finds the final answer in a text and compares it with a reference answer."""

from playtune.grading.answers import final_text, marked_answer
from playtune.grading.grades import Grade, grade
from playtune.grading.reference import Reference, read_reference, reference_text

__all__ = [
    "Grade",
    "Reference",
    "final_text",
    "grade",
    "marked_answer",
    "read_reference",
    "reference_text",
]
