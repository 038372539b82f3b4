"""Plays the final games with an export that differs from the evaluated model."""

from pathlib import Path
from typing import Any

from playtune.checks.exported import Exported, ReloadingFailed, with_export
from playtune.checks.findings import Findings
from playtune.evaluation.holdout import play_substitute
from playtune.evaluation.played import Yardstick, played
from playtune.evaluation.results import summarise
from playtune.evaluation.stored import final_games
from playtune.evaluation.table import describe_export
from playtune.games.types import Episode
from playtune.models.backends.base import Backend
from playtune.pipeline.final_eval import of_member
from playtune.plan import Plan
from playtune.storage.checkpoints import State
from playtune.storage.directory import RunDirectory


def measure_export(
    folder: Path,
    backend: Backend,
    plan: Plan,
    state: State,
    seat: int,
    directory: RunDirectory,
    findings: Findings,
) -> dict[str, Any] | None:
    """Return the export's result, with its paired difference from the evaluated model's result."""
    game, (_, first, others) = plan.game, state.chosen(plan.settings)

    def play(exported: Exported) -> list[Episode]:
        player, adapters = exported.player(), [first, *others.values()]
        return [
            of_member(name, episode) if name else episode
            for name, member in game.members.items()
            for episode in play_substitute(backend, member, adapters, seat, player)
        ]

    directory.say(
        "The merged model differs from the evaluated model, so it plays the final games too."
    )
    try:
        episodes = with_export(folder, backend, play)
    except ReloadingFailed as failure:
        findings.warn("export", f"The merged model could not play the final games: {failure}.")
        return None
    games = played(episodes), final_games(directory.path, len(episodes))
    result = {
        **summarise(game, episodes),
        "vs_judged": Yardstick.of(games, game.closed).lead(*games),
    }
    name = f"export_seat{seat}" if seat else "export"
    (directory.path / f"episodes/{name}.jsonl").unlink(missing_ok=True)
    directory.add_episodes(name, episodes)
    directory.say(describe_export(result))
    return result
