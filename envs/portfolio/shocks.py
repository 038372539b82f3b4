"""The kinds of shock: what each does to the market, and the headlines that announce it."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .action import ASSETS


@dataclass(frozen=True, eq=False)
class Shock:
    """A kind of shock, with its headlines by split. shocks.toml explains the fields."""

    kind: str
    tier: str
    label: str
    drivers: list[str]
    effects: list[list[float]]
    reasons: list[str]
    headlines: dict[str, list[str]]
    regime: str = "normal"
    infra_return: float = 0.04
    winning_bet: str = "status_quo"

    @property
    def obvious_asset(self) -> str:
        return ASSETS[np.argmax(self.effects[0])]

    @property
    def lasting_asset(self) -> str:
        return ASSETS[np.argmax(np.sum(self.effects, axis=0))]


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


_HEADLINES = _read("headlines.toml")
SHOCKS = {
    kind: Shock(kind=kind, headlines=_HEADLINES[kind], **table)
    for kind, table in _read("shocks.toml").items()
}
