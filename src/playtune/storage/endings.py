"""Archives a finished run's results under endings/, before more steps replace them."""

import shutil
from pathlib import Path

from playtune.storage.directory import RunDirectory, checkpoint_folders

ENDINGS = "endings"
_COPIED = (
    *("config.json", "summary.json", "report.html", "training.log"),
    *("metrics.jsonl", "seen.jsonl", "episodes", "adapters"),
)
_EXPORTS = ("final_merged*", "merged_*", "final_gguf*", "gguf_*")


def keep_ending(directory: RunDirectory) -> Path:
    """Copy the run's results to a new folder in endings/, move its exports there, and return it.

    The folder is a run directory too, so commands that read a run can open it. If an attempt was
    killed after it had made the copy, the next attempt recognises that copy by its checkpoint.
    """
    run, checkpoint = directory.path, checkpoint_folders(directory.path)[-1]
    numbers = [int(path.name) for path in run.glob(f"{ENDINGS}/*") if path.name.isdecimal()]
    last = max(numbers, default=0)
    if not (run / ENDINGS / str(last) / checkpoint.relative_to(run)).is_dir():
        last += 1
        with directory.replacing(f"{ENDINGS}/{last}") as draft:
            for path in filter(Path.exists, (*(run / name for name in _COPIED), checkpoint)):
                copy = shutil.copytree if path.is_dir() else shutil.copy
                copy(path, draft / path.relative_to(run))
    ending = run / ENDINGS / str(last)
    for export in exports_of(run):
        shutil.rmtree(ending / export.name, ignore_errors=True)
        shutil.move(export, ending)
    (run / "episodes/export.jsonl").unlink(missing_ok=True)
    return ending


def exports_of(run: Path) -> list[Path]:
    return sorted(path for pattern in _EXPORTS for path in run.glob(pattern) if path.is_dir())


def whole_run(folder: Path) -> Path:
    """Return the run that contains an ending. Any other folder is returned unchanged."""
    parent = folder.resolve().parent
    is_ending = parent.name == ENDINGS and (parent.parent / "config.json").is_file()
    return parent.parent if is_ending else folder
