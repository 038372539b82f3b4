"""Keeps keys and passwords out of whatever is printed, logged or published.

A secret is recognised by its name, in the environment, among a game's options or at the top level
of a user's file. Common formats, such as bearer tokens, are also recognised without a name.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

HIDDEN = "[hidden]"
_NAMES = r"api_?key|access_?key|password|passwd|secret(?:_?key)?|credentials?|authorization"
_SURE_NAME = re.compile(rf"({_NAMES})$", re.I)
_LOOSE_NAME = re.compile(r"(^|_)(key|token|auth|pat)$", re.I)
_FORMS = re.compile(
    r"(?<=://)(?:[^\s/@:]*:[^\s/@]+|[^\s/@]{20,})(?=@)"  # This is a URL's credentials.
    r"|(?<=\bBearer )(?=[\w.~+/=-]*\d)[\w.~+/=-]{8,}"
    r"|\b(?:sk-(?=[\w-]*\d)[\w-]{16,}|(?:hf|ghp)_[A-Za-z0-9]{30,})"
)
_IN_A_QUERY = re.compile(rf"([?&][\w-]*(?:{_NAMES}|key|token|sig|signature)=)[^\s&'\"]+", re.I)
_SHORTEST, _RECOGNISABLE, _LONGEST_CUT = 6, 12, 300  # These are lengths in characters.
_DEEPEST = 4  # Nested options are searched to this depth.

_remembered: set[str] = set()


def is_secret(name: str, value: Any) -> bool:
    """Return whether a named value is a secret.

    Settings such as `answer_key="solution"` and `stop_token="END"` are not secrets.
    """
    name, text = name.replace("-", "_").rpartition(".")[2], str(value)
    is_random = len(text) >= 20 or (len(text) >= 8 and any(map(str.isdigit, text)))
    return bool(_SURE_NAME.search(name) or (is_random and _LOOSE_NAME.search(name)))


def remember_secrets(values: Mapping[Any, Any]) -> None:
    """Record the secrets among these named values, so that later output hides them."""
    _remembered.update(_secrets_in(values))


def without_secrets(text: str) -> str:
    known = _remembered | _in_environment(tuple(os.environ.items()))
    if pattern := _pattern_of(frozenset(known)):
        text = pattern.sub(HIDDEN, text)
    return _IN_A_QUERY.sub(rf"\1{HIDDEN}", _FORMS.sub(HIDDEN, text))


@lru_cache(maxsize=1)
def _pattern_of(secrets: frozenset[str]) -> re.Pattern[str] | None:
    """Build a pattern for each secret and its long prefixes, since a message may truncate it."""
    prefixes = {
        secret[:length]
        for secret in secrets
        for length in (len(secret), *range(_RECOGNISABLE, min(len(secret), _LONGEST_CUT)))
    }
    longest_first = sorted(prefixes, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if prefixes else None


@lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> set[str]:
    return set(_secrets_in(dict(variables)))


def _secrets_in(values: Mapping[Any, Any], depth: int = 0) -> Iterator[str]:
    for name, value in list(values.items()):
        if type(value) is dict and depth < _DEEPEST and not str(name).startswith("__"):
            yield from _secrets_in(value, depth + 1)
        elif isinstance(value, str) and is_secret(str(name), value):
            secret = value.strip().removeprefix("Bearer ")
            # The path of a key file is not itself a secret.
            if len(secret) >= _SHORTEST and not os.path.exists(secret):
                yield from (secret, quote(secret, safe="", errors="replace"))
