"""Turns a server's observations into text, and a model's answers into its actions."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from playtune import ConfigError
from playtune.toolkit import unknown

_BOOKKEEPING = ("metadata", "reward", "done")
_FENCED = re.compile(r"```\w*\n(.*?)```", re.S)


def fields_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return a JSON schema's fields, with references resolved and optional types unwrapped."""

    def plain(field: Any) -> Any:
        kinds = [kind for kind in field.get("anyOf", ()) if kind.get("type") != "null"]
        field = field | kinds[0] if len(kinds) == 1 else field
        return schema.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], {}) | field

    fields = schema.get("properties", {}).items()
    return {name: plain(field) for name, field in fields if name not in _BOOKKEEPING}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def observation_text(observation: Mapping[str, Any], names: Sequence[str]) -> str:
    """Return the named fields, or else all that have a value. A single field needs no label."""
    for name in names:
        if name not in observation:
            raise unknown("field in game.observation", name, observation)
    shown = {
        name: as_text(observation[name])
        for name in names or observation
        if observation[name] not in (None, "") and (names or name not in _BOOKKEEPING)
    }
    lines = shown.values() if len(shown) == 1 else map(": ".join, shown.items())
    return "\n".join(lines).encode(errors="replace").decode() or "(There is no observation.)"


@dataclass(frozen=True)
class Actions:
    """The form of a server's actions: one field that is the whole answer, or else a JSON object."""

    schema: Mapping[str, Any]
    field: str | None

    @classmethod
    def of(cls, schema: Mapping[str, Any], field: str | None) -> "Actions":
        fields = fields_of(schema)
        if field and field not in fields:
            raise unknown("field in game.action", field, fields)
        required = [name for name in schema.get("required", ()) if name in fields]
        if field and (others := set(required) - {field}):
            raise ConfigError(f"An action also needs {', '.join(others)}. Leave out game.action.")
        candidates = [] if "tool_name" in fields else required or list(fields)
        return cls(schema, field or (candidates[0] if len(candidates) == 1 else None))

    @property
    def _form(self) -> dict[str, Any]:
        return dict(fields_of(self.schema)[self.field]) if self.field else {}

    def instruction(self) -> str:
        if not self.field:
            fields = {
                name: {key: value for key, value in form.items() if key not in ("title", "$ref")}
                for name, form in fields_of(self.schema).items()
            }
            return f"Answer with one JSON object alone. Its fields are: {as_text(fields)}"
        if moves := self.choices({}):
            return f"Answer with one of these alone: {', '.join(moves)}."
        kind = self._form.get("type", "string")
        form = "" if kind == "string" else f", as a JSON {kind}"
        return f"Reply with the {self.field} alone{form}."

    def choices(self, observation: Mapping[str, Any]) -> list[str]:
        """Return the legal moves that the observation or the schema lists, if either does."""
        listed = observation.get("legal_actions") if self.field else None
        moves = listed if isinstance(listed, list) and listed else self._form.get("enum", ())
        return list(map(as_text, moves))

    def read(self, answer: str) -> dict[str, Any] | None:
        """Return the action that an answer stands for, or None if it stands for none."""
        if self._form.get("type", "string") == "string" and self.field:
            by_name = {move.lower(): move for move in self.choices({})}
            text = answer.strip()
            is_exact = text in by_name.values()
            move = text if is_exact else by_name.get(text.strip(".").lower(), text)
            return {self.field: move} if text else None
        with suppress(ValueError, RecursionError):
            value = json.loads([answer, *_FENCED.findall(answer)][-1])
            json.dumps(value, allow_nan=False)
            if self.field:
                return {self.field: value}
            if isinstance(value, dict):
                return value | ({"type": "call_tool"} if "tool_name" in value else {})
        return None
