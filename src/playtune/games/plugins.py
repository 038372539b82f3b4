"""Loads recipes, games and rewards by path. Bundled ones get no special treatment.

Such a file may import the files and packages next to it. They are found by reading its import
statements, including those inside functions, so everything that it can import is fingerprinted
too. Its folder is not added to `sys.path`, so it cannot shadow an installed module.
"""

import ast
import hashlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Literal, get_args

from playtune.utils.errors import ConfigError, PlaytuneError, unknown
from playtune.utils.folders import folder_of
from playtune.utils.secrets import remember_secrets
from playtune.utils.time_limit import TimedOut, time_limit

Kind = Literal["recipe", "game", "reward"]

_FOLDERS = {"recipe": "train", "game": "envs", "reward": "rewards"}
_PACKAGE = Path(__file__).resolve().parents[1]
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
        raise ConfigError(f"There is no {kind} file at {path.absolute()}. Check the path.")
    raise unknown(kind, name_or_path, bundled(kind))


_checks: list[Callable[[Kind, Path, Path], None]] = []


@contextmanager
def checked_by(check: Callable[[Kind, Path, Path], None]) -> Iterator[None]:
    """Call `check` before loading any file that is not bundled. It may raise to reject the file.

    It gets the kind, the resolved path, and the path as the user wrote it.
    """
    _checks.append(check)
    try:
        yield
    finally:
        _checks.remove(check)


def load(kind: Kind, name_or_path: str, timeout: float = 0) -> ModuleType:
    path = locate(kind, name_or_path)
    for check in () if name_or_path in bundled(kind) else _checks:
        check(kind, path, Path(os.path.expanduser(name_or_path)))
    imported = {file: fingerprint(file) for file in sorted(imported_by(path))}
    offer(imported)
    # The name includes a content hash, so that a long-lived process reloads an edited file.
    identity = hashlib.sha256(f"{path}{fingerprint(path)}{imported}".encode()).hexdigest()[:12]
    name = f"playtune_{kind}_{identity}"
    if name in sys.modules:
        return sys.modules[name]
    spec = module_spec(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # A recipe is the user's script, and may choose the folder that the whole run works in.
        with nullcontext() if kind == "recipe" else folder_of(path).in_use(), time_limit(timeout):
            spec.loader.exec_module(module)
    except (Exception, SystemExit, TimedOut) as error:
        del sys.modules[name]
        remember_secrets(vars(module))
        raise ConfigError(
            f"The {kind} cannot be loaded: {describe_failure(error, path)}"
        ) from error
    remember_secrets(vars(module))
    return module


def describe_failure(error: BaseException, path: Path) -> str:
    """Describe an error, with the last line of the user's code in its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if Path(frame.filename).is_relative_to(path)]
    place = (
        f"{user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else str(path)
    )
    kind = "" if isinstance(error, PlaytuneError | TimedOut) else f"{type(error).__name__}: "
    return f"{place}: {kind}{error}"


def fingerprint(path: Path) -> str:
    """Return the SHA-256 of a file or a folder, ignoring hidden, backup and cache files."""
    digest = hashlib.sha256()
    for file in _files(path) if path.is_dir() else [path]:
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    return digest.hexdigest()


@cache
def library_fingerprint() -> str:
    """Return a fingerprint of playtune's own code, which tells one release from another."""
    files = (file for file in _files(_PACKAGE) if not file.is_relative_to(_PACKAGE / "bundled"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def version_of(path: Path) -> int:
    """Return the `VERSION` that a bundled file states, or else 1. The file is not run."""
    source = (path / "__init__.py" if path.is_dir() else path).read_bytes()
    return int(stated[1]) if (stated := re.search(rb"^VERSION = (\d+)", source, re.M)) else 1


def bundled_versions(paths: Container[str]) -> dict[str, tuple[Kind, int]]:
    """Return the kind and the version of each of these paths that is bundled."""
    files = ((kind, path) for kind in get_args(Kind) for path in bundled(kind).values())
    return {str(path): (kind, version_of(path)) for kind, path in files if str(path) in paths}


def weights_fingerprint(folder: Path) -> str:
    """Hash a model's or an adapter's folder. For speed, read only about 256 pages of each file."""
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


class _Finder:
    def __init__(self) -> None:
        self.offered: dict[str, tuple[Path, str]] = {}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return module_spec(name, self.offered[name][0]) if name in self.offered else None


_finder = _Finder()


def module_spec(name: str, path: Path) -> ModuleSpec | None:
    return importlib.util.spec_from_file_location(
        name, path / "__init__.py" if path.is_dir() else path
    )


def imported_by(path: Path) -> set[Path]:
    """Return the files and packages next to `path` that it imports, directly or indirectly."""
    reached, unread = {path}, [path]
    while unread:
        for name in _imported_names(unread.pop()):
            package, file = path.with_name(name), path.with_name(f"{name}.py")
            sibling = package if (package / "__init__.py").is_file() else file
            if sibling not in reached and sibling.exists() and not _is_installed(sibling):
                reached.add(sibling)
                unread.append(sibling)
    return reached - {path}


def offer(fingerprints: Mapping[Path, str]) -> None:
    """Make these files importable.

    If one was edited, or takes the name of an earlier file, all offered modules are reloaded.
    """
    sources = {path.stem: (path, fingerprint) for path, fingerprint in fingerprints.items()}
    if any(_finder.offered.get(name, source) != source for name, source in sources.items()):
        for name in [name for name in sys.modules if name.partition(".")[0] in _finder.offered]:
            del sys.modules[name]
    _finder.offered |= sources
    if sources and _finder not in sys.meta_path:
        sys.meta_path.append(_finder)


def _imported_names(path: Path) -> Iterator[str]:
    for file in path.rglob("*.py") if path.is_dir() else [path]:
        with suppress(OSError, SyntaxError, ValueError):  # the import itself reports these errors
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield node.module.partition(".")[0]


def _is_installed(sibling: Path) -> bool:
    """Tell whether a file's module name already belongs to another module."""
    if sibling.stem in _finder.offered:
        return False
    try:
        spec = importlib.util.find_spec(sibling.stem)
    except ValueError:  # the module was created at run time
        return True
    return spec is not None and not Path(spec.origin or "").resolve().is_relative_to(sibling)
