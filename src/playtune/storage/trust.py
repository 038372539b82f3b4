"""Decides which of the Python files named in a run's config.json may be loaded.

A run may come from someone else. Loading a file runs its code, and a server that the run names
would get the user's key.
"""

import os
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playtune.games import plugins
from playtune.storage.documents import flat, read_config
from playtune.storage.endings import whole_run
from playtune.utils.errors import ConfigError
from playtune.utils.served import GAME_KEY_VARIABLE, KEY_VARIABLE, key_in
from playtune.utils.terminal import show

_LOOPBACK = re.compile(r"\w+://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?([/#].*)?")


@contextmanager
def guarding_run_code(runs: Sequence[Path | None], trust_code: bool) -> Iterator[None]:
    """Check each file that is not bundled before it is loaded within the block.

    A file that came with one of `runs` is refused, unless `trust_code` is set. The path of any
    other file is printed.
    """
    configs = {run: config for run in runs if run and (config := read_config(run))}
    for run, config in () if trust_code else configs.items():
        _require_no_key_to_leave(run, config)
    recorded = {path for config in configs.values() for path in config["fingerprints"]}
    named: set[Path] = set()

    def check_file(kind: plugins.Kind, path: Path, as_written: Path) -> None:
        if path in named or not configs:
            return
        for run in () if trust_code else configs:
            if came_with(whole_run(run), path, as_written, recorded):
                raise ConfigError(
                    f"The {kind} {path} seems to have come with the run {run}, and loading it runs "
                    "its code. Read it and the files that it imports. If you trust them, pass "
                    "--trust-code."
                )
        show(f"Loading the {kind} {path}")
        named.add(path)

    with plugins.checked_by(check_file):
        yield


def _require_no_key_to_leave(run: Path, config: Mapping[str, Any]) -> None:
    for key, value in (*flat(config["settings"]), *config["flags"]):
        variable = GAME_KEY_VARIABLE if "game" in key.split(".") else KEY_VARIABLE
        for url in _urls_in(value):
            if not _LOOPBACK.fullmatch(url) and key_in(variable):
                raise ConfigError(
                    f"The run {run} names the server {url:.200}, which may be sent the key in "
                    f"{variable}. If the key is meant for that server, pass --trust-code. "
                    "Otherwise unset the variable."
                )


def _urls_in(value: Any) -> Iterator[str]:
    """Yield the URLs in a setting, including those among the options of a mixture's games."""
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _urls_in(item)
    elif isinstance(value, str) and re.match(r"\s*(http|ws)s?://", value, re.I):
        yield value


def came_with(run: Path, file: Path, as_written: Path, recorded: Container[str]) -> bool:
    """Return whether `file` seems to have come with the run.

    That is so if it is inside the run. It is also so if it has moved along with the run: the run
    recorded another path, and the folder that holds both is not the working directory or above it.
    """
    link = as_written.absolute().parent.resolve() / as_written.name
    if any(path.is_relative_to(run.resolve()) for path in (file, link)):
        return True
    shared_folder = os.path.commonpath([file, run.resolve()])
    return str(file) not in recorded and not Path.cwd().is_relative_to(shared_folder)
