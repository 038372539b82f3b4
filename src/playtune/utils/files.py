"""Reads users' text files in common encodings, and writes playtune's own files atomically."""

import bz2
import errno
import gzip
import io
import json
import lzma
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from playtune.utils.errors import ConfigError

MAX_FILE_BYTES = 512 * 2**20
UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
WINDOWS = "cp1252"
"""The encoding in which Excel saves CSV files in Western Europe and the Americas."""
# Other alphabets, and UTF-8 with a stray byte, look like this when they are read as cp1252.
_NOT_WESTERN = re.compile("[^\0-\x7f]{5}|[\xc2\xc3][\xa0-\xbf]|\xe2\u20ac")


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file as bytes, decompressing it if its name ends in .gz, .bz2 or .xz."""
    try:
        with UNPACKERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path} cannot be read: {cause}.") from error


def read_text(path: Path, max_bytes: int | None = None, fallback: str | None = None) -> str:
    """Read a file as UTF-8, UTF-16, UTF-32 or else `fallback`, and normalise its line endings."""
    with opened(path) as file:
        return text_of(read_bytes(file, path, max_bytes), path, fallback)


def read_bytes(file: IO[bytes], path: Path, max_bytes: int | None = None) -> bytes:
    limit = max_bytes or MAX_FILE_BYTES
    if len(data := file.read(limit + 1)) > limit:  # A pipe's size is not known in advance.
        raise too_large(path, limit)
    return data


def too_large(path: Path, limit: int) -> ConfigError:
    return ConfigError(f"{path} is over {limit >> 20:,} MiB. Pass a part of it.")


def text_of(data: bytes, path: Path, fallback: str | None = None) -> str:
    from bs4 import UnicodeDammit

    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise ConfigError(f"{path} is a workbook or an archive. Save it as text, such as CSV.")
    encodings = [json.detect_encoding(data), *filter(None, [fallback])]
    decoded = UnicodeDammit(data, user_encodings=encodings)
    text, encoding = decoded.unicode_markup or "", str(decoded.original_encoding)
    is_unicode = encoding.startswith("utf") and not decoded.contains_replacement_characters
    if data and not is_unicode and not (fallback and encoding == fallback.lower()):
        raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8.")
    if encoding == WINDOWS and (garbled := _NOT_WESTERN.search(text)):
        line = text.count("\n", 0, garbled.start()) + 1
        raise ConfigError(f"{path}, line {line}: the encoding is unclear. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_whole(path: Path, text: str) -> None:
    """Write a text file atomically, so that a reader never sees a partial file."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(text, encoding="utf-8", errors="replace")
    fsync(draft)
    draft.replace(path)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # These errors mean only that the file system does not support fsync.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    """Convert a value for strict JSON: NumPy values to Python's, keys to text and NaN to null."""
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
    """Yield the records of a JSON Lines file, or nothing if the file is missing.

    Incomplete lines, such as a killed process leaves, are skipped.
    """
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - last_bytes, 0) if last_bytes else 0)
        for line in file:
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict):
                    yield record
