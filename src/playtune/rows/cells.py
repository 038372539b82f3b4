"""Reads the values of single cells."""

import ast
import json
import math
import re
import sys
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

MOST_CHARACTERS = 4_000_000
MISSING = ("nan", "NaN", "NA", "#N/A", "NULL")
"""pandas, R, Excel and databases write an empty cell in these ways."""

_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value|tool_calls|name)["']""")
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|,\s*dtype=[^)]*|[\w.+-]+|\S""")
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def is_empty(value: Any) -> bool:
    """Tell whether a value is None, NaN or blank text."""
    if isinstance(value, str):
        return not value.strip()
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return True
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def plain(text: str) -> str:
    """Normalise a text's case and spacing. Stored splits depend on this, so do not change it."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).strip(" .*\"'")


def literal(cell: str) -> Any:
    """Return the list or the mapping that JSON, Python or NumPy wrote in a cell, or the text."""
    if cell.startswith(("[", "{")):
        with suppress(*_UNREADABLE):
            return json.loads(cell)
        with suppress(*_UNREADABLE):
            return ast.literal_eval(_as_python(cell))
    return cell


def _as_python(cell: str) -> str:
    """Add the commas that NumPy leaves out, and remove its `array(..., dtype=...)`."""
    tokens = [token for token in _TOKEN.findall(cell) if not re.match(r"array$|,.", token, re.S)]
    return "".join(
        token if before in "[{(,:" or token in "]}),:" else f",{token}"
        for before, token in zip(["[", *tokens], tokens, strict=False)
    )


def table_value(column: str, cell: str) -> Any:
    """Return a table's cell as text, unless it holds messages or one of verl's mappings."""
    if _CHAT.match(cell):
        if isinstance(value := literal(cell), str):
            if re.search("""["']role["']""", cell):
                raise ValueError(f"its {column} holds messages that are cut off. Save it as JSON")
        elif any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value):
            return value
    elif column in ("reward_model", "extra_info") and isinstance(value := literal(cell), dict):
        return value
    return cell


def without_arrays(value: Any) -> Any:
    """Turn the NumPy arrays and numbers in a DataFrame's cell into Python's, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return list(map(without_arrays, value))
    if isinstance(value, Mapping):
        return {key: without_arrays(item) for key, item in value.items()}
    return value
