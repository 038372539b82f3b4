"""Versions of the defaults, so that a run keeps the behaviour of the release that began it."""

from collections.abc import Mapping
from typing import Any

# What each version added, with the value that behaves as the version before did.
# Keys are as for `--set`, with a stage named by its kind.
ADDED: dict[int, dict[str, Any]] = {
    2: {"defaults_version": 1, "max_num_seqs": None, "grpo.importance_cap": 0},
}
LATEST = max(ADDED)


def former_defaults(version: int) -> dict[str, Any]:
    """The settings that came after this version, at the values that stand for its behaviour."""
    return {
        key: value for own, added in ADDED.items() if own > version for key, value in added.items()
    }


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The `settings` of a config.json, with those that its release did not have."""
    former = former_defaults(stored.get("defaults_version", 1))

    def filled(part: Mapping[str, Any], scope: str) -> dict[str, Any]:
        pairs = ((*key.rpartition(".")[::2], value) for key, value in former.items())
        return {name: value for own, name, value in pairs if own == scope} | dict(part)

    return filled(stored, "") | {
        "checks": filled(stored["checks"], "checks"),
        "stages": [filled(stage, stage["kind"]) for stage in stored["stages"]],
    }
