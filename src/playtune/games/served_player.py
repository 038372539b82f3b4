"""A model behind an OpenAI-compatible server, as a player."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from playtune.games import tools
from playtune.games.event_loop import gather
from playtune.games.loop import Decision, Player, scripted_players
from playtune.games.types import MOST_TURNS, Game, Messages, Turn
from playtune.utils.served import ServedModel, is_served, served_model


@dataclass(frozen=True)
class ServedPlayer:
    """A player that abandons a match if the server refuses its prompt, as when it is too long."""

    model: ServedModel
    temperature: float = 1.0
    max_tokens: int = 2048

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        return gather(self._turn(decision) for decision in decisions)

    async def _turn(self, decision: Decision) -> Turn | None:
        if decision.table and len(decision.table.turns[decision.seat]) >= MOST_TURNS:
            return None
        messages, schemas = tools.apart(decision.messages)
        reply = await self.model.reply_to(
            _with_calls_apart(messages) if schemas else messages,
            self.max_tokens,
            temperature=self.temperature,
            seed=decision.seed,
            **({"tools": schemas} if schemas else {}),
        )
        if reply is None:
            return None
        move = reply.text
        with suppress(ValueError):  # A malformed call is the model's mistake, and is left out.
            move = tools.with_written_calls({"content": move, "tool_calls": reply.tool_calls})[
                "content"
            ]
        text, conclusion = reply.reasoning + move, move if reply.reasoning else None
        return Turn(decision.messages, text, truncated=reply.is_cut_off, conclusion=conclusion)


def opponents_named(game: Game, names: Sequence[str]) -> dict[str, Player]:
    """Return the opponents with these names: the game's scripts, and any given as URL#MODEL."""
    served = {name: ServedPlayer(served_model(name)) for name in names if is_served(name)}
    return scripted_players(game, [name for name in names if name not in served]) | served


def _with_calls_apart(messages: Messages) -> list[dict[str, Any]]:
    """Convert tool calls to OpenAI's form, in which an id links each result to its call."""
    converted: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for message in messages:
        entry: dict[str, Any] = {"role": message["role"], "content": message["content"]}
        if message["role"] == "assistant":
            entry = tools.as_message(message["content"])
            for index, call in enumerate(entry.get("tool_calls", ())):
                # Mistral's models need an id of exactly nine letters or digits.
                unanswered.append(call.setdefault("id", f"c{len(converted):04}n{index:03}"))
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        elif message["role"] == "tool":
            entry |= {"tool_call_id": unanswered.pop(0)} if unanswered else {"role": "user"}
        converted.append(entry)
    return converted
