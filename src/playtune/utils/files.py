"""Text files as people save them, and files of ours that appear whole or not at all."""

import errno
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from playtune.utils.errors import ConfigError

MAX_FILE_BYTES = 512 * 2**20


def read_text(path: Path, max_bytes: int | None = None, fallback: str | None = None) -> str:
    """UTF-8, 16 or 32 with any line ends. `fallback` is the encoding of a file that is none."""
    limit = max_bytes or MAX_FILE_BYTES
    try:
        with path.open("rb") as file:  # it may be a pipe, which has no size to ask for
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > limit:
        raise ConfigError(f"{path} is over {limit >> 20} MiB. Pass a part of it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise ConfigError(f"{path} is a workbook or an archive. Save it as text, such as CSV.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if not fallback:
            line = data.count(b"\n", 0, error.start) + 1
            raise ConfigError(
                f"{path}, line {line}: this is not UTF-8. Save it as UTF-8."
            ) from error
        text = data.decode(fallback, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_whole(path: Path, text: str) -> None:
    """The file appears whole or not at all."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(text, encoding="utf-8", errors="replace")
    fsync(draft)
    draft.replace(path)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # it cannot be asked to
            raise
    finally:
        os.close(descriptor)


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    """Strict JSON from whatever a game reports: NumPy values, odd keys, NaN (as null)."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else repr(value)


def read_lines(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """Nothing from a missing file, or from a line that a kill has torn."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - last_bytes, 0) if last_bytes else 0)
        for line in file:
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict):
                    yield record
