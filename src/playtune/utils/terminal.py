"""Formats output for the terminal: untrusted text, durations and sizes."""

import re
import sys
from typing import TextIO

from playtune.utils.secrets import without_secrets

# These characters could control the terminal, or reorder or break a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def as_text(text: str) -> str:
    """Make text safe to show, by hiding secrets and escaping control characters."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], without_secrets(text))


def show(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(as_text(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min"


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
