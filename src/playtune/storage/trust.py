"""Runs get shared, and a run's config.json names Python files. This decides which may be run."""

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
    """Within it, a file that is not bundled is named before it is loaded, or is refused."""
    configs = {run: own for run in runs if run and (own := read_config(run))}
    recorded = {path for each in configs.values() for path in each["fingerprints"]}
    named: set[Path] = set()

    def vet(kind: plugins.Kind, path: Path, as_written: Path) -> None:
        if path in named or not configs:
            return
        for run in () if trust_code else configs:
            if came_with(whole_run(run), path, as_written, recorded):
                raise ConfigError(
                    f"The {kind} {path} seems to have come with the run {run}, and loading it "
                    "runs its code. Read it and the files that it imports, and pass --trust-code."
                )
        show(f"Loading the {kind} {path}")
        named.add(path)

    with plugins.checked_by(vet):
        yield


def came_with(run: Path, file: Path, as_written: Path, recorded: Container[str]) -> bool:
    """It is in the run, or has moved along with it, in a folder other than the user's project."""
    link = as_written.absolute().parent.resolve() / as_written.name
    if any(each.is_relative_to(run.resolve()) for each in (file, link)):
        return True
    shared_folder = os.path.commonpath([file, run.resolve()])
    return str(file) not in recorded and not Path.cwd().is_relative_to(shared_folder)
