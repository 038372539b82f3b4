"""Text files as people save them."""

import json
from pathlib import Path

from playtune.errors import BadInput

MAX_FILE_BYTES = 512 * 2**20


def read_text(path: Path, max_bytes: int | None = None, fallback: str | None = None) -> str:
    """UTF-8, 16 or 32 with any line ends. `fallback` is the encoding of a file that is none."""
    limit = max_bytes or MAX_FILE_BYTES
    try:
        with path.open("rb") as file:  # it may be a pipe, which has no size to ask for
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > limit:
        raise BadInput(f"{path} is over {limit >> 20} MiB. Pass a part of it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise BadInput(f"{path} is a workbook or an archive. Save it as text, such as CSV.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if not fallback:
            line = data.count(b"\n", 0, error.start) + 1
            raise BadInput(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from error
        text = data.decode(fallback, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
