"""Reads the evidence for a diagnosis: a run's stored games and its metric curves."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from playtune.config.settings import GRPO, Stage
from playtune.evaluation.played import Record
from playtune.plan import Plan
from playtune.storage.directory import run_of
from playtune.utils.files import read_lines
from playtune.utils.secrets import without_secrets

_LAST_BYTES = 2**24
_LATEST_GAMES = 128
_LONGEST_QUOTE = 160


@dataclass(frozen=True)
class Trained:
    """The curves and games of one stage that has taken training steps."""

    stage: Stage
    curves: dict[str, list[float]]
    games: list[Record]
    """The most recent training games that the stage has stored."""


@dataclass(frozen=True)
class Evidence:
    games: list[Record]
    """The model's final games or, if there are none, its last training games."""
    start: list[Record] = field(default_factory=list)
    stages: list[Trained] = field(default_factory=list)
    best_score: float | None = None
    seats: int = 1
    cap: int = 0
    """The value of max_answer_tokens."""
    rolled_back: Collection[str] = ()
    legal_mass: float | None = None
    """The model's probability of a legal answer at the end, if training chose among legal moves."""

    @property
    def rl_stages(self) -> list[Trained]:
        return [trained for trained in self.stages if isinstance(trained.stage, GRPO)]


def read_evidence(
    run: Path, plan: Plan, member: str | None = None, rolled_back: Collection[str] = ()
) -> Evidence:
    """Read a run's evidence. With a `member` of a mixture, read only its games and scores."""

    def games(name: str, most_bytes: int | None = None) -> list[Record]:
        lines = read_lines(run / f"episodes/{name}.jsonl", most_bytes)
        return [game for game in lines if not member or game.get("game") == member]

    curves: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for line in read_lines(run / "metrics.jsonl"):
        scalars = line["scalars"]
        if member:
            scalars["rollout/score/mean"] = scalars.get(f"rollout/score/in_{member}")
        for name, value in scalars.items():
            if value is not None:
                curves[line["stage"]][name].append(value)
    stages = [
        Trained(stage, dict(curves[stage.name]), games(f"train_{stage.name}", _LAST_BYTES))
        for stage in plan.settings.stages
        if stage.name in curves
    ]
    game = plan.game.members[member] if member else plan.game
    latest = stages[-1].games[-_LATEST_GAMES:] if stages else []
    return Evidence(
        games("final_model") or latest,
        games("final_start"),
        stages,
        game.best_score(),
        game.seats,
        plan.settings.max_answer_tokens,
        rolled_back,
        _legal_mass(run if stages else run_of(plan.settings.adapter or plan.settings.model)),
    )


def _legal_mass(trained_in: Path | None) -> float | None:
    lines = list(read_lines(trained_in / "metrics.jsonl", _LAST_BYTES)) if trained_in else []
    return lines[-1]["scalars"].get("rollout/legal_mass") if lines else None


def move_of(turn: Record) -> str:
    """Return an answer without its reasoning."""
    return str(turn.get("conclusion", turn["text"])).strip()


def moves_of(game: Record) -> list[str]:
    return [move_of(turn) for turn in game["turns"]]


def quoted(text: str) -> str:
    text = without_secrets(text)
    return repr(text[:_LONGEST_QUOTE]) + "..." * (len(text) > _LONGEST_QUOTE)
