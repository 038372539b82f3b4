"""What `--resume` takes from the earlier attempt, and what it refuses to change."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from playtune.config.defaults import LATEST, completed, former_defaults
from playtune.config.settings import Settings
from playtune.errors import BadInput
from playtune.runs.directory import FORMAT, as_json, checkpoint_folders

Flags = Sequence[tuple[str, Any]]

# What a stop may ask the user to change. None alters what is learned, beyond rounding
# and the importance weights that correct for a sampler's.
MAY_CHANGE = {
    *("checks", "dead_group_limit", "code_timeout", "token_budget", "prefix_sharing", "sampler"),
    *("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "export", "export_precision"),
    *("report_to", "max_num_seqs"),
}


def read_stored(run: Path, name: str) -> dict[str, Any] | None:
    try:
        document: dict[str, Any] = json.loads((run / name).read_text(encoding="utf-8-sig"))
        version = document["format"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise _damaged(run / name, error) from error
    if version != FORMAT:
        raise BadInput(f"{run} has format {version}, and this is {FORMAT}. Upgrade playtune.")
    return document


def read_config(run: Path) -> dict[str, Any] | None:
    """With the settings that came after its release."""
    if not (config := read_stored(run, "config.json")):
        return None
    try:
        settings = completed(config["settings"])
    except (LookupError, TypeError, AttributeError) as error:
        raise _damaged(run / "config.json", error) from error
    if settings["defaults_version"] > LATEST:
        raise BadInput(f"{run} was written by a later release. Upgrade playtune.")
    return config | {"settings": settings}


def _damaged(file: Path, error: Exception) -> BadInput:
    return BadInput(
        f"{file} is damaged or not playtune's ({error!r}). Restore it, or check the path."
    )


def require_config(run: Path) -> dict[str, Any]:
    if not (config := read_config(run)):
        raise BadInput(f"{run} has no config.json. Pass a run directory.")
    return config


def begun_run(run: Path) -> dict[str, Any] | None:
    """Its config.json, if it got past the preflight. Before that, anything may be mended."""
    config = read_config(run)
    has_begun = checkpoint_folders(run) or (run / "metrics.jsonl").exists() or is_finished(run)
    return config if has_begun else None


def defaults_version_of(run: Path) -> int:
    config = begun_run(run)
    version: int = config["settings"]["defaults_version"] if config else LATEST
    return version


def is_finished(run: Path) -> bool:
    return (read_stored(run, "summary.json") or {}).get("status") == "finished"


def with_earlier_flags(config: Mapping[str, Any], flags: Flags) -> Flags:
    """So that they need not be typed again. Removing a reward twice would be an error."""
    earlier = [(key, value) for key, value in config["flags"]]
    new = [each for each in flags if not (each in earlier and each[0].endswith("rewards"))]
    return [*(each for each in earlier if each not in new), *new]


def check_unchanged(
    config: Mapping[str, Any], settings: Settings, fingerprints: Mapping[str, str]
) -> list[str]:
    """Returns the changes that are allowed, in words."""
    allowed, refused = changed_settings(config, settings)
    refused = refused or [f"{path} has changed" for path in edited_files(config, fingerprints)]
    if refused:
        more = f", and {len(refused) - 5} more" if refused[5:] else ""
        raise BadInput(
            f"This is not the run that was begun: {'; '.join(refused[:5])}{more}. Restore that to "
            "resume, or start another run, from a checkpoint of this one with --adapter."
        )
    return allowed


def changed_settings(config: Mapping[str, Any], settings: Settings) -> tuple[list[str], list[str]]:
    """In words: those that may change, and those that may not."""
    then, now = dict(flat(config["settings"])), _flat_settings(settings)
    allowed: list[str] = []
    refused: list[str] = []
    for key in then | now:
        if then.get(key) != now.get(key):
            change = f"{key} was {then.get(key)!r} and is now {now.get(key)!r}"
            (allowed if _may_change(key) else refused).append(change)
    return allowed, refused


def edited_files(config: Mapping[str, Any], now: Mapping[str, str]) -> list[str]:
    """Or added, or removed."""
    then = config["fingerprints"]
    return files_not_among(now, then) or files_not_among(then, now)


def files_not_among(files: Mapping[str, str], others: Mapping[str, str]) -> list[str]:
    """Of fingerprints. By name rather than path, since a checkout may move."""
    known = {(Path(path).name, digest) for path, digest in others.items()}
    return [path for path, digest in files.items() if (Path(path).name, digest) not in known]


def lasting(settings: Settings) -> dict[str, Any]:
    """Those that a resumed run must keep, less later additions that behave as they did before."""
    kinds, former = {each.name: each.kind for each in settings.stages}, former_defaults(1)

    def is_as_before(key: str, value: Any) -> bool:
        scope, dot, name = key.partition(".")
        return (kinds.get(scope, scope) + dot + name, value) in former.items()

    own = _flat_settings(settings).items()
    return {key: value for key, value in own if not (_may_change(key) or is_as_before(key, value))}


def _may_change(key: str) -> bool:
    return "game" not in key.split(".") and not MAY_CHANGE.isdisjoint(key.split("."))


def _flat_settings(settings: Settings) -> dict[str, Any]:
    return dict(flat(json.loads(as_json(settings.model_dump()))))


def flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With keys as for `--set`."""
    for key, value in values.items():
        if key == "stages" and not prefix:
            yield key, [stage["name"] for stage in value]
            for stage in value:
                yield from flat(stage, f"{stage['name']}.")
        elif isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
