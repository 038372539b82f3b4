"""Decides which of the Python files named in a run's config.json may be loaded.

A run may come from someone else, and loading a file runs its code.
"""

import os
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from playtune.games import plugins
from playtune.storage.documents import read_config
from playtune.storage.endings import whole_run
from playtune.utils.errors import ConfigError
from playtune.utils.terminal import show


@contextmanager
def guarding_run_code(runs: Sequence[Path | None], trust_code: bool) -> Iterator[None]:
    """Check each file that is not bundled before it is loaded within the block.

    A file that came with one of `runs` is refused, unless `trust_code` is set. The path of any
    other file is printed.
    """
    configs = {run: config for run in runs if run and (config := read_config(run))}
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
