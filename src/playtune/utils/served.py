"""The client for a model behind an OpenAI-compatible server, for players and for the judge."""

import asyncio
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from playtune.utils.errors import ConfigError, Outage
from playtune.utils.secrets import remember_secrets
from playtune.utils.time_limit import restart_time_limit

if TYPE_CHECKING:
    import httpx

KEY_VARIABLE = "PLAYTUNE_API_KEY"
GAME_KEY_VARIABLE = "PLAYTUNE_GAME_KEY"  # for the server that a game's option `url` names
AT_ONCE, TRIES = 8, 6
FIRST_WAIT, LONGEST_WAIT, TIMEOUT = 1.0, 120.0, 240.0  # seconds
# These statuses reject one request, such as one that is too long or that a content filter stops.
_REFUSALS = (400, 413, 422)
_MOST_REFUSALS = 8  # in a row
_WORTH_RETRYING = (408, 409, 429)


def is_served(name: str | None) -> bool:
    return str(name).lower().startswith(("http://", "https://"))


def require_plain_url(url: str, key_variable: str) -> None:
    """Refuse a URL that could hold a secret, because a run stores its settings."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query:
            raise ConfigError(
                "A server's URL must have no password and no query, because it is stored with the "
                f"run. Put the key in the environment variable {key_variable}."
            )
        if is_served(url) and parts.hostname and parts.port != 0 and url.isprintable():
            return
    raise ConfigError(f"{url!r:.200} is not a URL such as http://127.0.0.1:8080.")


def key_in(variable: str) -> dict[str, str]:
    """Return the headers that send the key in this environment variable, if it is set."""
    if not (key := os.environ.get(variable, "").strip()):
        return {}
    remember_secrets({"api_key": key})
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{variable} has a character that no key has. Set it again.")
    return {"Authorization": f"Bearer {key}"}


@dataclass(frozen=True)
class Reply:
    text: str
    """The answer, without any reasoning."""
    reasoning: str = ""
    """All that came before the answer, with its <think> tags."""
    tool_calls: Any = None
    is_cut_off: bool = False

    def last_json_object(self) -> dict[str, Any] | None:
        """Return the last JSON object in the answer, which may be in a code fence or in prose."""
        found, end, decoder = None, 0, json.JSONDecoder()
        for opening in re.finditer("{", self.text):
            if opening.start() >= end:
                with suppress(ValueError, RecursionError):
                    found, end = decoder.raw_decode(self.text, opening.start())
        return found


@dataclass
class ServedModel:
    url: str
    model: str
    key_variable: str = KEY_VARIABLE
    timeout: float = TIMEOUT
    _slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(AT_ONCE))
    requests: int = 0
    refusals: list[str] = field(default_factory=list)
    """The server's reason for each request that it has refused."""
    _refusals_in_a_row: int = 0
    _cap_name: str = "max_tokens"

    def __post_init__(self) -> None:
        require_plain_url(self.url, self.key_variable)

    @cached_property
    def _client(self) -> "httpx.AsyncClient":
        import httpx

        url = self.url.rstrip("/").removesuffix("/chat/completions")
        # The event loop stands still while the model trains, so an idle connection would go stale.
        limits = httpx.Limits(max_keepalive_connections=0)
        return httpx.AsyncClient(base_url=url, timeout=self.timeout, limits=limits)

    async def reply_to(
        self, messages: Sequence[Mapping[str, Any]], max_tokens: int | None = None, **options: Any
    ) -> Reply | None:
        """Return the model's reply, or None if the server refuses this one request.

        Raise `Outage` if the server keeps failing, or keeps refusing.
        """
        cap = {self._cap_name: max_tokens} if max_tokens else {}
        response = await self._post({"model": self.model, "messages": messages, **cap, **options})
        if response.status_code not in _REFUSALS:
            self.requests, self._refusals_in_a_row = self.requests + 1, 0
            return self._read(response)
        # OpenAI's reasoning models know only the newer name, and many servers only the older one.
        if "max_tokens" in cap and "max_completion_tokens" in response.text:
            self._cap_name = "max_completion_tokens"
            return await self.reply_to(messages, max_tokens, **options)
        self.requests, self._refusals_in_a_row = self.requests + 1, self._refusals_in_a_row + 1
        self.refusals.append(_described(response))
        if self._refusals_in_a_row >= _MOST_REFUSALS:
            self._refusals_in_a_row = 0
            raise self._outage(f"refused {_MOST_REFUSALS} requests in a row", _described(response))
        return None

    def require_few_refusals(self, share: float = 0) -> None:
        """Raise `Outage` if the server has refused more than this share of all requests."""
        if len(self.refusals) > share * self.requests:
            refused = f"refused {len(self.refusals)} of {self.requests} requests"
            raise self._outage(refused, self.refusals[-1])

    async def _post(self, request: dict[str, Any]) -> "httpx.Response":
        import httpx

        headers = key_in(self.key_variable) | {"Content-Type": "application/json"}
        async with self._slots:  # A request that waits keeps its slot, which eases a rate limit.
            for attempt in range(TRIES):
                wait = FIRST_WAIT * 2**attempt
                restart_time_limit()
                try:
                    response = await self._client.post(
                        "chat/completions", content=json.dumps(request), headers=headers
                    )
                except httpx.RequestError as error:
                    failure = repr(error)
                else:
                    if response.is_success or response.status_code in _REFUSALS:
                        return response
                    failure, wait = _described(response), _asked_wait(response) or wait
                    if not (response.is_server_error or response.status_code in _WORTH_RETRYING):
                        raise self._outage("rejects the request", failure)
                restart_time_limit()
                await asyncio.sleep(min(wait, LONGEST_WAIT) * (attempt + 1 < TRIES))
        raise self._outage("does not answer", failure)

    def _read(self, response: "httpx.Response") -> Reply:
        try:
            choice = response.json()["choices"][0]
            message = choice["message"]
            content = message.get("content") or ""
            parts = [content] if isinstance(content, str) else [p.get("text", "") for p in content]
            text = "".join(parts).encode(errors="replace").decode()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._outage("sent no chat completion", _described(response)) from None
        if apart := message.get("reasoning_content") or message.get("reasoning"):
            text = f"<think>\n{str(apart).strip()}\n</think>\n\n{text}"
        _, end, rest = text.rpartition("</think>")
        answer = "" if "<think>" in rest else rest.lstrip() if end else rest
        return Reply(
            answer,
            text.removesuffix(answer),
            message.get("tool_calls"),
            choice.get("finish_reason") == "length",
        )

    def _outage(self, what: str, detail: str) -> Outage:
        return Outage(
            f"The server of {self.url}#{self.model} {what} ({detail}). Check the server, the "
            f"model's name, the key in {self.key_variable}, and the URL, which usually ends in /v1."
        )


@cache
def served_model(name: str) -> ServedModel:
    """Return the client for a name of the form URL#MODEL."""
    url, _, model = name.partition("#")
    require_plain_url(url, KEY_VARIABLE)
    if not model.strip():
        raise ConfigError(f"Name the server's model after a #, as in {url}#MODEL.")
    return ServedModel(url, model)


def _described(response: "httpx.Response") -> str:
    return f"{response.status_code} {response.text:.300}".strip()


def _asked_wait(response: "httpx.Response") -> float | None:
    """Read the header Retry-After, which gives seconds or a date."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        is_seconds = re.fullmatch(r"[\d.]+", value)
        return (
            float(value) if is_seconds else parsedate_to_datetime(value).timestamp() - time.time()
        )
    return None
