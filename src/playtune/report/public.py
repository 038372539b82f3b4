"""Decides what the model card and the report may show about a run, since people share both.

A setting is shown only if a rule here allows it. config.json keeps all settings.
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
# The values of these settings are words that playtune defines, or names that the curves show.
_WORDS = {
    *("recipe", "profile", "stages", "backend", "cpu_precision", "sampler", "final_adapter"),
    *("export_precision", "report_to", "name", "kind", "schedule", "advantage_scale"),
    *("kl_reference", "opponents", "estimator", "loss", "optimizer", "legal_moves"),
}
_LONGEST = 4000  # This is more characters than the report shows of any text.
_WORD = re.compile(r"[\w-]{1,40}")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NAME = r"[\w.@+~-]+"
_FOLDER = rf"(?:[\w-]+ ){{0,3}}{_NAME}/"  # A folder may have spaces, as in "My Drive".
_PATH = re.compile(
    rf"(?<![\w/<:.\]])(?:~|\.\.?)?/(?:{_FOLDER})+{_NAME}"  # It starts with /, ~/, ./ or ../
    rf"|(?<![\w/<:.-]){_NAME}/(?:{_FOLDER})*{_NAME}\.[a-z]{{2,8}}\b"  # It is a relative file path.
)


def public_settings(settings: Mapping[str, Any], files: Collection[str] = ()) -> dict[str, Any]:
    """Return the stored `settings` under the keys of `--set`, with private values hidden.

    `files` are the paths of the local files that the run used.
    """
    is_bundled = settings["game_file"] in plugins.bundled("game")
    return {
        key: _game_option(key, value, is_bundled)
        if "game" in key.split(".")[:-1]
        else _library_setting(key, value, files)
        for key, value in flat(settings)
    }


def _game_option(key: str, value: Any, is_bundled: bool) -> Any:
    """Hide a game option unless it is a number, or a single word given to a bundled game.

    The options of a user's own game could hold any text.
    """
    takes_words = is_bundled and key.rpartition(".")[2] not in TEXT_FIELDS

    def is_allowed(item: Any) -> bool:
        is_word = takes_words and isinstance(item, str) and _WORD.fullmatch(item)
        return bool(is_word) or isinstance(item, int | float | None)

    items = value if isinstance(value, list | tuple) else [value]
    return value if all(map(is_allowed, items)) and not is_secret(key, value) else NOT_SHOWN


def _library_setting(key: str, value: Any, files: Collection[str]) -> Any:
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
    """Replace each file's path in a message with the file's name, and hide paths to folders.

    The `known` paths are recognised even if they are relative or contain spaces.
    """
    paths = {text for text in known if isinstance(text, str) and "/" in text.strip("/")}
    for path in sorted(paths, key=len, reverse=True):
        message = message.replace(path, _file_name(path))
    return _PATH.sub(lambda match: _file_name(match[0]), message[:_LONGEST])


def _file_name(path: str) -> str:
    is_file = re.search(r"\.[a-z]{2,8}\.?$", path.partition("::")[0]) and "://" not in path
    return Path(path).name if is_file else NOT_SHOWN
