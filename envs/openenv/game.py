"""An OpenEnv environment as a game of one seat. A match's score is the sum of its rewards."""

import asyncio
import json
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple, get_args

import httpx
from pydantic import Field

from playtune import ConfigError, Dialogue, Game, Match, Outcome, Split, Step
from playtune.toolkit import GAME_KEY_VARIABLE, key_in, require_plain_url

from .server import History, Server, server_at
from .texts import Actions, as_text, observation_text

_TRIAL_SEEDS = range(8)


class Position(NamedTuple):
    observation: dict[str, Any]
    reward: float
    is_over: bool


class Refused(Exception):
    """The server rejected an action as invalid."""


@dataclass(frozen=True)
class _Shown:
    """Picks the parts of a reply that reach the model or the score."""

    names: tuple[str, ...]

    def __call__(self, reply: dict[str, Any]) -> str:
        data = reply["data"]
        if reply["type"] != "observation" or data.get("done"):
            return repr((data.get("code"), data.get("reward")))
        return repr((observation_text(data["observation"], self.names), data.get("reward")))


class OpenEnv(Game):
    url: str = ""
    rules: str = ""
    """A description of the task, for the system prompt."""
    observation: tuple[str, ...] = ()
    """The fields of an observation that the model sees. The default is all that have a value."""
    action: str | None = None
    """The field of an action that the answer fills. The default is its only required field."""
    reset: dict[str, Any] = Field(default_factory=dict)
    """The arguments of `reset`, besides the seed."""
    conversation: bool = True
    max_turns: int = Field(default=32, ge=1, le=999)
    invalid_score: float | None = Field(default=None, allow_inf_nan=False)
    errors_are_invalid: bool = False
    """Whether an exception in the environment's `step` counts as an invalid move."""
    is_closed: bool = False

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return self.is_closed

    def model_post_init(self, _: Any) -> None:
        if not self.url:
            raise ConfigError("Name a running OpenEnv server: --set game.url=http://127.0.0.1:8000")
        if "seed" in self.reset:
            raise ConfigError("playtune gives each match its seed. Leave it out of game.reset.")
        require_plain_url(self._http_url, GAME_KEY_VARIABLE)
        try:
            import_module("websockets")
        except ImportError:
            raise ImportError('websockets is missing. Run: pip install ".[openenv]"') from None

    @property
    def _http_url(self) -> str:
        return re.sub("^ws", "http", self.url.strip()).rstrip("/").removesuffix("/ws")

    @property
    def server(self) -> Server:
        return server_at(self._http_url)

    @cached_property
    def actions(self) -> Actions:
        try:
            reply = httpx.get(
                f"{self._http_url}/schema", headers=key_in(GAME_KEY_VARIABLE), timeout=60
            )
            schema = reply.raise_for_status().json()["action"]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise self.server.outage(f"/schema gave {str(error).splitlines()[0]}") from None
        return Actions.of(schema, self.action)

    @cached_property
    def system_prompt(self) -> str:
        lines = [self.rules, self.actions.instruction()]
        if "tool_name" in self.actions.schema.get("properties", {}):
            listing = (*self.opening("train", 0), message("step", {"type": "list_tools"}))
            lines.append(f"The tools are: {as_text(self.at(listing).observation.get('tools'))}")
        return "\n".join(filter(None, lines))

    @cached_property
    def forfeit(self) -> float:
        """Return the score of an invalid move, which must not be a way to escape penalties.

        By default, it is what a match would score with the worst rewards of some random matches.
        Those are played twice, which finds a server that drops the seed.
        """
        actions, turns, ends = self.actions, [0.0], [0.0]
        for seed in (*_TRIAL_SEEDS, *_TRIAL_SEEDS):
            rng, history = random.Random(seed), self.opening("train", seed)
            position = self.at(history)
            while not position.is_over and len(history) <= self.max_turns:
                move = rng.choice(actions.choices(position.observation) or ["1"])
                if not (action := actions.read(move)):
                    break
                try:
                    position = self.at(history := (*history, message("step", action)))
                except (Refused, ConfigError):
                    break
                (ends if position.is_over else turns).append(position.reward)
        worst = min(self.max_turns * min(turns) + min(ends), -1.0)
        return worst if self.invalid_score is None else self.invalid_score

    def opening(self, split: Split, seed: int) -> History:
        """Return a match's reset. Each split has its own seeds, and all fit in 31 bits."""
        return (
            message(
                "reset", self.reset | {"seed": 3 * (seed % 2**29) + get_args(Split).index(split)}
            ),
        )

    def at(self, history: History) -> Position:
        reply = self.server.reply_to(history, _Shown(self.observation))
        data = reply["data"]
        if reply["type"] == "observation":
            return Position(
                data["observation"], float(data.get("reward") or 0), bool(data.get("done"))
            )
        cause = f"{data.get('code')}: {data.get('message')!s:.500}"
        if len(history) == 1:
            raise ConfigError(f"The server's `reset` failed with {cause}. Check game.reset.")
        is_exception = data.get("code") == "EXECUTION_ERROR"
        if data.get("code") == "VALIDATION_ERROR" or (is_exception and self.errors_are_invalid):
            raise Refused(cause)
        advice = " If that is how it rejects a move, set game.errors_are_invalid=true."
        raise ConfigError(f"The server's `step` failed with {cause}.{advice * is_exception}")

    def remarks(self) -> list[str]:
        self.match("train", 0)
        shown = _Shown(self.observation)
        replies = (self.server.reply_to(self.opening("train", n), shown) for n in _TRIAL_SEEDS)
        if self.is_closed or len(set(map(shown, replies))) > 1:
            return []
        return [
            "Every seed gives the same first observation. If the environment has only a few "
            "situations, set game.is_closed=true. Otherwise check that its `reset` uses the seed."
        ]

    def match(self, split: Split, seed: int) -> "Session":
        return Session(self, self.opening(split, seed), self.forfeit)


def message(kind: str, data: Any) -> str:
    return json.dumps({"type": kind, "data": data})


class Session(Match):
    def __init__(self, game: OpenEnv, history: History, forfeit: float) -> None:
        self._game, self._history, self._forfeit, self._score = game, history, forfeit, 0.0
        self._dialogue, self._choices = Dialogue(game.system_prompt, game.conversation), list[str]()

    async def begin(self) -> Step:  # type: ignore[override]
        if (position := await asyncio.to_thread(self._game.at, self._history)).is_over:
            raise ConfigError("The server's `reset` says `done` before any move. Check game.reset.")
        return self._asking(position)

    async def step(self, moves: Mapping[int, str]) -> Step:  # type: ignore[override]
        game, action = self._game, self._game.actions.read(moves[0])
        is_listed = action and (not self._choices or as_text(*action.values()) in self._choices)
        if not is_listed:
            return self._invalid("the answer is not a legal action")
        self._history += (message("step", action),)
        try:
            position = await asyncio.to_thread(game.at, self._history)
        except Refused as refusal:
            return self._invalid(str(refusal))
        self._score += position.reward
        self._dialogue.answered(moves[0])
        if not position.is_over and len(self._history) <= game.max_turns:
            return self._asking(position)
        if self._score < self._forfeit - 1e-9:
            raise ConfigError(
                f"A match scored {self._score:g}, and an invalid move scores {self._forfeit:g}, so "
                "the model would learn to give up. Set game.invalid_score to the lowest possible "
                "score."
            )
        ending = "" if position.is_over else "reached max_turns"
        facts = {"last_observation": observation_text(position.observation, ())[:10_000]}
        return Step(outcomes={0: Outcome(score=self._score, action=ending, facts=facts)})

    def abandon(self, seat: int) -> Step:
        return self._invalid("the match outgrew the context")

    def _asking(self, position: Position) -> Step:
        self._choices = self._game.actions.choices(position.observation)
        seen = self._dialogue.ask(observation_text(position.observation, self._game.observation))
        return Step({0: seen}, choices={0: self._choices} if self._choices else {})

    def _invalid(self, reason: str) -> Step:
        return Step(outcomes={0: Outcome(score=self._forfeit, valid=False, action=reason)})
