"""Utilities that the bundled games and rewards use. Your games and rewards may use them too."""

from playtune.games.answers import form_of, is_right
from playtune.games.prompts import Prompt, build_prompt
from playtune.games.row_index import naming
from playtune.games.sameness import RowKeys
from playtune.games.splits import Keys, deal, keys_by_game
from playtune.games.types import MOST_SEATS, inert
from playtune.grading import (
    Reference,
    final_text,
    grade,
    marked_answer,
    read_reference,
    reference_text,
)
from playtune.rows.cells import is_empty, plain
from playtune.rows.choices import Labelling, labelling_of
from playtune.rows.columns import (
    ANSWERS,
    DecimalMark,
    answer_in,
    column_among,
    lower,
    read_answer,
    train_and_test,
)
from playtune.rows.source import Record, Wanted, as_row
from playtune.rows.tables import cells_of, find_header
from playtune.sandbox.testing import code_in, pass_tests, tests_of
from playtune.utils.errors import Outage, listed, unknown
from playtune.utils.seeds import OwnRandomness, derive_seed
from playtune.utils.served import GAME_KEY_VARIABLE, ServedModel, key_in, require_plain_url
from playtune.utils.time_limit import TimedOut, time_limit

__all__ = [
    "ANSWERS",
    "GAME_KEY_VARIABLE",
    "MOST_SEATS",
    "DecimalMark",
    "Keys",
    "Labelling",
    "Outage",
    "OwnRandomness",
    "Prompt",
    "Record",
    "Reference",
    "RowKeys",
    "ServedModel",
    "TimedOut",
    "Wanted",
    "answer_in",
    "as_row",
    "build_prompt",
    "cells_of",
    "code_in",
    "column_among",
    "deal",
    "derive_seed",
    "final_text",
    "find_header",
    "form_of",
    "grade",
    "inert",
    "is_empty",
    "is_right",
    "key_in",
    "keys_by_game",
    "labelling_of",
    "listed",
    "lower",
    "marked_answer",
    "naming",
    "pass_tests",
    "plain",
    "read_answer",
    "read_reference",
    "reference_text",
    "require_plain_url",
    "tests_of",
    "time_limit",
    "train_and_test",
    "unknown",
]
