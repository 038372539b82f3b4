"""The run directory, as docs/runs.md describes it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict

from playtune.config.settings import Settings
from playtune.games import plugins
from playtune.games.types import Episode
from playtune.storage.claims import LOCK, lock, next_free, require_empty, writable
from playtune.storage.documents import write_document
from playtune.storage.migrate import FORMAT
from playtune.utils.errors import ConfigError
from playtune.utils.files import as_json, fsync
from playtune.utils.terminal import as_text, show

_PACKAGES = ("torch", "transformers", "trl", "peft", "datasets", "accelerate")
_GPU_PACKAGES = ("unsloth", "unsloth_zoo", "vllm", "bitsandbytes")
_BEFORE_CONFIG = {LOCK, "scratch", "config.json.partial", "summary.json", "training.log"}
_RESERVED_BYTES = 2**20
_GOOGLE_DRIVE = "/content/drive"
REST, MANIFEST = "state.pt", "checkpoint.json"


class Selection(NamedTuple):
    """The adapter of a run to export. The default is the one that was evaluated."""

    stage: str | None = None
    seat: int = 0

    @property
    def name(self) -> str:
        """Describe the adapter in words. The text is empty for the default adapter."""
        whose = f" of seat {self.seat}" if self.seat else ""
        return f"the {self.stage or 'final'} adapter{whose}" if any(self) else ""

    @property
    def folder(self) -> str:
        name = f"merged_{self.stage}" if self.stage else "final_merged"
        return f"{name}.seat{self.seat}" if self.seat else name

    @property
    def flags(self) -> str:
        return "".join(f" --{name} {value}" for name, value in self._asdict().items() if value)


class RunDirectory:
    """A run directory, which is locked from construction until its `with` block ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = lock(path)
        self.clear_scratch()
        self.scratch.mkdir()
        # Reserve some space, so that a run that fills the disk can still write its summary.
        (self.scratch / "reserve").write_bytes(os.urandom(_RESERVED_BYTES))

    @classmethod
    def claim(cls, out: Path | None, recipe: str, resume: bool) -> Self:
        """Lock `out`, or else the next free runs/<recipe>_run<N>.

        The directory must be empty, unless it holds a run that is being resumed.
        """
        with writable():
            path = out or next_free(recipe)
            path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in path.iterdir()}
            is_run = "config.json" in names or (LOCK in names and names <= _BEFORE_CONFIG)
            if not (resume and is_run):
                require_empty(path)
                # If two processes race, this fails for the second.
                (path / LOCK).touch(exist_ok=False)
            return cls(path)

    @classmethod
    @contextmanager
    def temporary(cls, out: Path | None) -> Iterator[Self]:
        """Yield a temporary run directory near `out`, to test the same disk and permissions."""
        with writable():
            if out and out.exists():
                require_empty(out)
            wanted = (out or Path("runs")).absolute()
            parent = next(path for path in (wanted, *wanted.parents) if path.exists())
            folder = tempfile.TemporaryDirectory(prefix="playtune-check-", dir=parent)
            directory = cls(Path(folder.name))
        with folder, directory:
            yield directory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear_scratch()
        os.close(self._lock)

    @property
    def quoted(self) -> str:
        return shlex.quote(str(self.path))

    @property
    def scratch(self) -> Path:
        """Return the folder for drafts, and for files that libraries would leave lying around."""
        return self.path.resolve() / "scratch"

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def say(self, text: str = "") -> None:
        show(text)
        self.log(text)

    def say_if_possible(self, text: str) -> None:
        with suppress(OSError):
            self.say(text)

    def log(self, text: str) -> None:
        self._append("training.log", [as_text(text)])

    def write_config(
        self, settings: Settings, flags: Sequence[tuple[str, Any]], fingerprints: Mapping[str, str]
    ) -> None:
        config = {
            "format": FORMAT,
            "settings": settings.model_dump(),
            "flags": flags,
            "versions": package_versions(),
            "git_commit": _git_commit(),
            "fingerprints": fingerprints,
            "library": plugins.library_fingerprint(),
            "bundled": plugins.bundled_versions(fingerprints),
        }
        self.write("config.json", config)

    def write(self, name: str, document: Mapping[str, Any]) -> None:
        write_document(self.path / name, document)

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yield a draft folder, which replaces `name` once it is complete and flushed to disk."""
        target, draft = self.path / name, self.scratch / "drafts" / name
        draft.mkdir(parents=True)
        try:
            yield draft
            for file in (*draft.rglob("*"), draft):
                fsync(file)
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                self._discard(target)
            shutil.move(draft, target)
            fsync(target.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def prune_checkpoints(self, keep: int) -> None:
        for folder in checkpoint_folders(self.path)[:-keep]:
            self._discard(folder)

    def _discard(self, folder: Path) -> None:
        """Delete a folder. It is moved first, so that no partial folder remains under its name."""
        shutil.rmtree(self.scratch / "discarded", ignore_errors=True)
        discarded = Path(shutil.move(folder, self.scratch / "discarded"))
        # Empty the files first, because Google Drive's bin would keep them and fill the quota.
        if discarded.is_relative_to(_GOOGLE_DRIVE):
            for file in filter(Path.is_file, discarded.rglob("*")):
                os.truncate(file, 0)
        shutil.rmtree(discarded)

    def add_metrics(self, step: int, stage: str, scalars: Mapping[str, float]) -> None:
        record = {"step": step, "time": time.time(), "stage": stage, "scalars": scalars}
        self._append("metrics.jsonl", [as_json(record)])

    def add_episodes(
        self,
        name: str,
        episodes: Iterable[Episode],
        rewards: Mapping[str, Sequence[float]] | None = None,
        extras: Mapping[str, Sequence[Any]] | None = None,
        **labels: Any,
    ) -> None:
        """Append episodes to episodes/<name>.jsonl.

        Each sequence in `rewards` and `extras` has one value per episode.
        """
        records, tables = [], {"rewards": rewards, "extras": extras}
        for index, episode in enumerate(episodes):
            entries = {
                name: {key: values[index] for key, values in table.items()}
                for name, table in tables.items()
                if table
            }
            records.append(as_json({**labels, **entries, **episode_record(episode)}))
        self._append(f"episodes/{name}.jsonl", records)

    def add_seen(self, digests: Sequence[str]) -> None:
        self._append("seen.jsonl", [as_json({"observations": digests})])

    def log_sizes(self) -> dict[str, int]:
        return {str(file.relative_to(self.path)): file.stat().st_size for file in self._logs()}

    def flush_logs(self) -> None:
        for file in self._logs():
            fsync(file)

    def forget_summary(self) -> None:
        for outdated in ("summary.json", "report.html"):
            (self.path / outdated).unlink(missing_ok=True)

    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Drop the log lines written since a checkpoint, which the run is about to write again."""
        current = self.log_sizes()
        for name in current | dict(sizes):
            if name not in sizes:
                (self.path / name).unlink()
            elif current.get(name, 0) < sizes[name]:
                self.say(f"{self.path / name} has lost lines, and the run continues without them.")
            else:
                os.truncate(self.path / name, sizes[name])

    def _logs(self) -> list[Path]:
        patterns = (
            "metrics",
            "seen",
            "episodes/validation*",
            "episodes/train_*",
            "episodes/final_*",
        )
        return [file for pattern in patterns for file in self.path.glob(f"{pattern}.jsonl")]

    def _append(self, name: str, lines: Iterable[str]) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)


def checkpoint_folders(run: Path) -> list[Path]:
    """Return a run's checkpoint folders, oldest first."""
    folders = [
        path for path in run.glob("checkpoints/*") if re.fullmatch(r"\d+-step\d+", path.name)
    ]
    return sorted(folders, key=lambda path: int(path.name.partition("-")[0]))


def package_versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {package: version(package) for package in ("playtune", *_PACKAGES, *_GPU_PACKAGES)}


def _git_commit() -> str | None:
    if not (plugins.ROOT / ".git").exists():
        return None
    command = ["git", "-C", str(plugins.ROOT), "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def episode_record(episode: Episode) -> dict[str, Any]:
    turns = [dict(vars(turn)) for turn in episode.turns]
    for turn in turns:
        turn["prompt_tokens"] = len(turn.pop("prompt_ids"))
        turn["answer_tokens"] = len(turn.pop("answer_ids"))
        del turn["sampler_logprobs"], turn["step"], turn["legal"]
        if turn["conclusion"] is None:
            del turn["conclusion"]
    left_out = ("columns",) if episode.game else ("columns", "game")
    return {name: value for name, value in vars(episode).items() if name not in left_out} | {
        "turns": turns
    }


class StageStep(TypedDict):
    stage: str
    step: int


def require_checkpoint(run: Path) -> None:
    if not any(map(is_whole, checkpoint_folders(run))):
        raise ConfigError(
            f"{run} has no intact checkpoint to resume from, and was not changed. Start another "
            "run from its last adapter, with --adapter DIR --skip-sft."
        )


def hashed(folder: Path) -> tuple[str, str]:
    """Return the names of a checkpoint's hashed files: the weights, and the rest of the state.

    The weights are those of an adapter, or in full training those of the whole model.
    """
    is_adapter = (folder / "adapter_config.json").exists()
    return f"{'adapter_' * is_adapter}model.safetensors", REST


def is_whole(folder: Path) -> bool:
    try:
        hashes = json.loads((folder / MANIFEST).read_text())["sha256"]
        return all(plugins.fingerprint(folder / name) == hashes[name] for name in hashed(folder))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def run_of(name: str) -> Path | None:
    """Return the run directory that contains an adapter or a model, if there is one."""
    path = Path(name).expanduser()
    return next(filter(is_run, path.resolve().parents[:3]), None) if path.is_dir() else None


def is_run(path: Path) -> bool:
    return (path / "training.log").is_file() and (path / "config.json").is_file()
