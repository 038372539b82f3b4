"""Reads and writes the JSON documents that playtune stores. Each states its format."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from playtune.storage import migrate
from playtune.utils.errors import ConfigError
from playtune.utils.files import as_json, write_whole
from playtune.utils.secrets import remember_secrets

FORMAT = 1  # The format of every document except config.json and checkpoint.json.


def write_document(path: Path, document: Mapping[str, Any]) -> None:
    write_whole(path, as_json({"format": FORMAT, **document}, indent=2) + "\n")


def read_stored(folder: Path, name: str, latest: int = FORMAT) -> dict[str, Any] | None:
    try:
        document: dict[str, Any] = json.loads((folder / name).read_text(encoding="utf-8-sig"))
        migrate.require_known_format(folder, document["format"], latest)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise _damaged(folder / name, error) from error
    return document


def read_summary(run: Path) -> dict[str, Any]:
    """Return a run's summary.json. It is empty during training, or if the run was killed."""
    try:
        return migrate.migrate_results(read_stored(run, "summary.json") or {})
    except (LookupError, TypeError, AttributeError) as error:
        raise _damaged(run / "summary.json", error) from error


def is_finished(run: Path) -> bool:
    return read_summary(run).get("status") == "finished"


def has_result(run: Path) -> bool:
    """Return whether a run's summary is worth keeping: the run has finished or been evaluated."""
    return is_finished(run) or bool(read_summary(run).get("final"))


def read_config(run: Path) -> dict[str, Any] | None:
    if not (stored := read_stored(run, "config.json", migrate.FORMAT)):
        return None
    try:
        config = migrate.migrate_config(stored)
        remember_secrets(dict(flat(config["settings"])))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(run / "config.json", error) from error
    return config


def require_config(run: Path) -> dict[str, Any]:
    if not (config := read_config(run)):
        raise ConfigError(f"{run} has no config.json. Pass a run directory.")
    return config


def _damaged(file: Path, error: Exception) -> ConfigError:
    return ConfigError(
        f"{file} is damaged or was not written by playtune ({error!r}). Restore it, or check the "
        "path."
    )


def flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the stored settings as (key, value) pairs, with the keys that `--set` takes."""
    for key, value in values.items():
        if key == "stages" and not prefix:
            yield key, [stage["name"] for stage in value]
            for stage in value:
                yield from flat(stage, f"{stage['name']}.")
        elif isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
