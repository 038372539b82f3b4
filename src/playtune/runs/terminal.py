"""Printing text that a model or a user wrote."""

import re
import sys
from typing import TextIO

# Control characters, which could drive the terminal, and those that reorder or break a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def as_text(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def show(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(as_text(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()
