"""Loads recipes, games and rewards by path. Bundled ones get no special treatment."""

import hashlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Literal

from playtune.errors import BadInput, PlaytuneError, unknown
from playtune.time_limit import TimedOut, time_limit

Kind = Literal["recipe", "game", "reward"]

_FOLDERS = {"recipe": "train", "game": "envs", "reward": "rewards"}
_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the three folders inside the package; a checkout has them at its root.
ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]


def bundled(kind: Kind) -> dict[str, Path]:
    return {
        path.stem: path
        for path in sorted((ROOT / _FOLDERS[kind]).iterdir())
        if path.suffix == ".py" or (path / "__init__.py").is_file()
    }


def locate(kind: Kind, name_or_path: str) -> Path:
    if name_or_path in bundled(kind):
        return bundled(kind)[name_or_path]
    path = Path(os.path.expanduser(name_or_path))
    if (path.suffix == ".py" and path.is_file()) or (path / "__init__.py").is_file():
        return path.resolve()
    if path.suffix == ".py" or len(path.parts) > 1:
        raise BadInput(f"There is no {kind} file at {path.absolute()}. Check the path.")
    raise unknown(kind, name_or_path, bundled(kind))


def load(kind: Kind, name_or_path: str, timeout: float = 0) -> ModuleType:
    path = locate(kind, name_or_path)
    # Named by content too, so that an edited file is read again in a long-lived process.
    identity = hashlib.sha256(f"{path}{fingerprint(path)}".encode()).hexdigest()[:12]
    name = f"playtune_{kind}_{identity}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(
        name, path / "__init__.py" if path.is_dir() else path
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with time_limit(timeout):
            spec.loader.exec_module(module)
    except (Exception, SystemExit, TimedOut) as error:
        del sys.modules[name]
        raise BadInput(f"The {kind} cannot be loaded: {describe_failure(error, path)}") from error
    return module


def describe_failure(error: BaseException, path: Path) -> str:
    """The error, at the last line of the user's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(path)]
    place = f"{own[-1].filename}, line {own[-1].lineno}" if own else str(path)
    kind = "" if isinstance(error, PlaytuneError | TimedOut) else f"{type(error).__name__}: "
    return f"{place}: {kind}{error}"


def fingerprint(path: Path) -> str:
    """SHA-256 of a file, or of a folder's files, leaving out what editors and Python put there."""
    digest = hashlib.sha256()
    for file in _files(path) if path.is_dir() else [path]:
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    return digest.hexdigest()


def weights_fingerprint(folder: Path) -> str:
    """Of a model or an adapter. It reads 256 pages spread over each file, so that it is quick."""
    digest = hashlib.sha256()
    for file in sorted(folder.iterdir()):
        if file.suffix in (".safetensors", ".bin", ".json", ".jinja", ".model") and file.is_file():
            with file.open("rb") as stream:
                size = file.stat().st_size
                for start in range(0, size, max(size // 256, 4096)):
                    digest.update(os.pread(stream.fileno(), 4096, start))
    return digest.hexdigest()


def _files(folder: Path) -> list[Path]:
    def is_litter(part: str) -> bool:
        return part.startswith(".") or part.endswith("~") or part == "__pycache__"

    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return [file for file in files if not any(map(is_litter, file.relative_to(folder).parts))]
