"""Tells from the name of a file or a sheet which split it holds."""

import re
from pathlib import Path
from typing import TypeVar

TRAIN, TEST, VALIDATION = "train", "test", "validation"
_ROLES = {
    TRAIN: "train[a-z]*",
    TEST: "test[a-z]*|eval|evaluation",
    VALIDATION: "valid[a-z]*|val|dev",
}
_SHARD_NUMBER = re.compile(r"[-_.]?\d+(?:[-_]of[-_]\d+.*)?$")

Split = TypeVar("Split")


def split_name(file: Path) -> str:
    """Return the name that a split's shards share. `file` is relative to the data's folder."""
    stem = _SHARD_NUMBER.sub("", file.name.partition(".")[0])
    in_a_splits_folder = role_of(file.parent.name) and not role_of(stem)
    return file.parent.name if in_a_splits_folder else stem or TRAIN


def role_of(name: str) -> str | None:
    """Return `train`, `test` or `validation` if a word of the name suggests it, or else None."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
    roles = (role for word in words for role, form in _ROLES.items() if re.fullmatch(form, word))
    return next(roles, None)


def with_usual_names(splits: dict[str, Split]) -> dict[str, Split]:
    """Add the alias `train`, `test` or `validation` wherever exactly one split fits it."""
    usual = {}
    for role in _ROLES.keys() - set(map(str.casefold, splits)):
        names = [name for name in splits if role_of(name) == role]
        if role == TRAIN and not names:
            names = [name for name in splits if not role_of(name)]
        if len(names) == 1:
            usual[role] = splits[names[0]]
    return splits | usual if len(splits) > 1 else splits
