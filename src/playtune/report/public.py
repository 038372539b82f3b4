"""Decides what the model card and the report may say of a run, since people share both.

A setting is shown only if a rule here allows it. config.json keeps them all.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from playtune.config.resolve import TEXT_FIELDS
from playtune.games import plugins
from playtune.games.reward_specs import RewardSpec
from playtune.storage.documents import flat
from playtune.utils.secrets import is_secret

NOT_SHOWN = "[not shown]"
# The settings whose texts are words of playtune's own, or names that the curves show anyway.
_WORDS = {
    *("recipe", "profile", "stages", "backend", "cpu_precision", "sampler", "final_adapter"),
    *("export_precision", "report_to", "name", "kind", "schedule", "advantage_scale"),
    *("kl_reference", "opponents", "estimator", "loss", "optimizer", "legal_moves"),
}
_LONGEST = 4000  # characters, which is more than the report shows of a text
_WORD = re.compile(r"[\w-]{1,40}")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NAME = r"[\w.@+~-]+"
_FOLDER = rf"(?:[\w-]+ ){{0,3}}{_NAME}/"  # it may have spaces, as in "My Drive"
_PATH = re.compile(
    rf"(?<![\w/<:.\]])(?:~|\.\.?)?/(?:{_FOLDER})+{_NAME}"  # from the root, the home or here
    rf"|(?<![\w/<:.-]){_NAME}/(?:{_FOLDER})*{_NAME}\.[a-z]{{2,8}}\b"  # relative, to a file
)


def public_settings(settings: Mapping[str, Any], files: Collection[str] = ()) -> dict[str, Any]:
    """Return the stored `settings` by the keys of `--set`. `files` are the run's local ones."""
    is_bundled = settings["game_file"] in plugins.bundled("game")
    return {
        key: _game_option(key, value, is_bundled)
        if "game" in key.split(".")[:-1]
        else _own_setting(key, value, files)
        for key, value in flat(settings)
    }


def _game_option(key: str, value: Any, is_bundled: bool) -> Any:
    """Allow numbers, and a bundled game's single words. A user's own game may hold any text."""
    takes_words = is_bundled and key.rpartition(".")[2] not in TEXT_FIELDS

    def is_allowed(item: Any) -> bool:
        is_word = takes_words and isinstance(item, str) and _WORD.fullmatch(item)
        return bool(is_word) or isinstance(item, int | float | None)

    items = value if isinstance(value, list | tuple) else [value]
    return value if all(map(is_allowed, items)) and not is_secret(key, value) else NOT_SHOWN


def _own_setting(key: str, value: Any, files: Collection[str]) -> Any:
    scope, _, name = key.rpartition(".")
    if isinstance(value, int | float | None) or name in _WORDS or scope == "checks":
        return value
    if name in ("rewards", "score_rewards"):
        specs = map(RewardSpec.parse, value)
        return [f"{spec.name}:{spec.weight:g}".removesuffix(":1") for spec in specs]
    if name in ("model", "teacher") and _is_on_a_hub(value, files):
        return value
    return value if key == "game_file" and value in plugins.bundled("game") else NOT_SHOWN


def _is_on_a_hub(model: str, files: Collection[str]) -> bool:
    is_local = Path(model).exists() or any(file.endswith(f"/{model}") for file in files)
    return bool(_HUB_NAME.fullmatch(model)) and not is_local


def without_folders(message: str, known: Iterable[Any]) -> str:
    """Cut each path in a message down to its file's name, and leave out folders altogether.

    The `known` paths are found even where they are relative or hold spaces.
    """
    paths = {each for each in known if isinstance(each, str) and "/" in each.strip("/")}
    for path in sorted(paths, key=len, reverse=True):
        message = message.replace(path, _file_name(path))
    return _PATH.sub(lambda found: _file_name(found[0]), message[:_LONGEST])


def _file_name(path: str) -> str:
    is_file = re.search(r"\.[a-z]{2,8}\.?$", path.partition("::")[0]) and "://" not in path
    return Path(path).name if is_file else NOT_SHOWN
