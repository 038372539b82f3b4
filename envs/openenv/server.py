"""Plays any number of matches on an OpenEnv server, over as many WebSockets as it allows.

One connection holds one environment, and many servers allow only one connection. So a match owns
none. It is only a list of messages: its reset, and its actions so far. A connection that is at
another match is brought to this one by sending those messages again. The model can then answer all
matches in one batch, and a lost connection loses no match.
"""

import json
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from playtune.toolkit import GAME_KEY_VARIABLE, Outage, key_in

TRIES, FIRST_WAIT = 5, 0.5
REPLY_SECONDS, IDLE_SECONDS, SECONDS_FOR_A_PLACE = 240.0, 10.0, 60.0
_MOST_CONNECTIONS, _MOST_REMEMBERED, _LONGEST_REPLY = 32, 100_000, 2**26

History = tuple[str, ...]
"""The messages that lead to a position, as JSON."""
Shown = Callable[[dict[str, Any]], str]


class _Full(Exception):
    """The server has no room for another connection."""


@dataclass
class _Connection:
    socket: Any
    closing: ExitStack
    history: History = ()

    def ask(self, message: str) -> dict[str, Any]:
        from websockets import ConnectionClosed

        with suppress(ConnectionClosed):  # A server that is full says so, and hangs up at once.
            self.socket.send(message)
        reply = json.loads(self.socket.recv(REPLY_SECONDS))
        if not isinstance(reply, dict) or not isinstance(reply.get("data"), dict):
            raise ValueError(f"its reply is not OpenEnv's: {reply!r:.200}")
        if reply["data"].get("code") == "CAPACITY_REACHED":
            raise _Full
        return reply


class Server:
    def __init__(self, url: str) -> None:
        self.url, self._changed = url, threading.Condition()
        self._idle: list[_Connection] = []
        self._open, self._capacity, self._last_used = 0, _MOST_CONNECTIONS, 0.0
        self._seen = OrderedDict[int, int]()
        threading.Thread(target=self._close_when_idle, daemon=True).start()

    def reply_to(self, history: History, shown: Shown) -> dict[str, Any]:
        """Return the reply to the last message. Raise an error if it differs from an earlier one.

        `shown` picks what must repeat from a reply, which may also hold a time or a random id.
        """
        from websockets import WebSocketException

        failures, patience = 0, time.monotonic() + SECONDS_FOR_A_PLACE
        while True:
            connection = self._take(history[:-1])
            try:
                connection = connection or self._connect()
                reply = self._play(connection, history, shown)
            except BaseException as error:
                self._drop(connection, is_full=isinstance(error, _Full))
                if not isinstance(error, _Full | OSError | ValueError | WebSocketException):
                    raise
                if isinstance(error, _Full) and not self._open and time.monotonic() > patience:
                    raise self.outage("all of its sessions are taken by other clients") from None
                if not isinstance(error, _Full) and (failures := failures + 1) == TRIES:
                    raise self.outage(str(error) or repr(error)) from None
                time.sleep(FIRST_WAIT * (2**failures // 2 if self._open else 2**failures))
            else:
                with self._changed:
                    self._idle.append(connection)
                    self._last_used = time.monotonic()
                    self._changed.notify()
                return reply

    def outage(self, cause: str) -> Outage:
        return Outage(
            f"The OpenEnv server at {self.url} does not answer: {cause:.300}. Start it, or check "
            "game.url."
        )

    def _play(self, connection: _Connection, history: History, shown: Shown) -> dict[str, Any]:
        done = len(history) - 1 if connection.history == history[:-1] else 0
        for count in range(done + 1, len(history) + 1):
            reply = connection.ask(history[count - 1])
            self._require_repeat(history[:count], hash(shown(reply)), shown)
        connection.history = history if reply["type"] == "observation" else ()
        return reply

    def _require_repeat(self, history: History, reply: int, shown: Shown) -> None:
        with self._changed:
            earlier = self._seen.setdefault(hash((history, shown)), reply)
            if len(self._seen) > _MOST_REMEMBERED:
                self._seen.popitem(last=False)
        if earlier != reply:
            raise Outage(
                f"The OpenEnv server at {self.url} drops the seed: it gave two different results "
                f"for {', then '.join(history):.300}. The answers in a group, and the players in "
                "an evaluation, must meet the same match. Make the environment's `reset` take "
                "`seed`, and draw all of its randomness from it. If only a time or an id differs, "
                "name the fields that the model needs in game.observation."
            )

    def _take(self, history: History) -> _Connection | None:
        """Return the best idle connection for a match, or None if a new one should be opened."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle or self._open < self._capacity)
            for connection in self._idle:
                if connection.history == history and history:
                    self._idle.remove(connection)
                    return connection
            if self._open < self._capacity:
                self._open += 1
                return None
            # The latest has just moved. The others may hold matches that are about to.
            return self._idle.pop()

    def _connect(self) -> _Connection:
        from websockets.sync.client import connect

        address, closing = f"ws{self.url[4:]}/ws", ExitStack()
        socket = connect(
            address,
            additional_headers=key_in(GAME_KEY_VARIABLE),
            max_size=_LONGEST_REPLY,
            ping_interval=None,  # A server whose environment is busy may not answer a ping.
            close_timeout=1,
        )
        return _Connection(closing.enter_context(socket), closing)

    def _drop(self, connection: _Connection | None, is_full: bool = False) -> None:
        if connection:
            connection.closing.close()
        with self._changed:
            self._open -= 1
            if is_full:
                self._capacity = max(self._open, 1)
            self._changed.notify()

    def _close_when_idle(self) -> None:
        """Give idle sessions back, since another process may be waiting for them."""
        while True:
            time.sleep(IDLE_SECONDS / 2)
            with self._changed:
                is_quiet = time.monotonic() > self._last_used + IDLE_SECONDS
                if is_quiet and len(self._idle) == self._open:
                    while self._idle:
                        self._drop(self._idle.pop())
                    self._capacity = _MOST_CONNECTIONS


server_at = cache(Server)
