"""Checks playtune's assumptions about the internals of Unsloth, TRL and vLLM before using them."""

import inspect
import pkgutil
from importlib.metadata import version
from typing import Any

from playtune.utils.errors import ConfigError


def require(holds: object, package: str, assumption: str) -> None:
    if not holds:
        raise _mismatch(package, assumption)


def _mismatch(package: str, assumption: str) -> ConfigError:
    return ConfigError(
        f"playtune relies on this, which is not so in {package} {version(package)}: "
        f"{assumption}. Install the versions that playtune's requirements.txt pins."
    )


def internal(path: str, *parameters: str) -> Any:
    """Return the object that `module:name` names, and check that it takes `parameters`."""
    package = path.partition(":")[0].partition(".")[0]
    try:
        target = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _mismatch(package, f"{path} exists") from error
    require_parameters(target, package, path, *parameters)
    return target


def require_parameters(function: Any, package: str, name: str, *parameters: str) -> None:
    for parameter in parameters:
        require(
            parameter in inspect.signature(function).parameters,
            package,
            f"{name} takes {parameter}",
        )
