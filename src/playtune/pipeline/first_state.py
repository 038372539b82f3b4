"""Builds the initial state of a new run or an evaluation."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from playtune.config.settings import LOADED, Settings, seat_name
from playtune.evaluation.seen import Seen
from playtune.evaluation.stored import verdict_settings
from playtune.games.types import MOST_SEATS
from playtune.models.backends.base import Backend
from playtune.pipeline.request import RunRequest
from playtune.pipeline.targets import stored_settings, warm_start_of
from playtune.storage.checkpoints import State, read_seats, with_seats
from playtune.storage.directory import RunDirectory, run_of
from playtune.storage.documents import read_summary


def first_state(
    request: RunRequest, backend: Backend, directory: RunDirectory, revision: str | None
) -> State:
    settings = request.settings
    directory.rewind({})
    trained_in = request.trained_in or run_of(settings.adapter or settings.model)
    Seen(directory).begin(trained_in, trains=bool(settings.stages))
    seats = read_seats(backend, Path(settings.adapter)) if settings.adapter else {}
    snapshots = with_seats({}, seats)
    # An evaluation's request names the starting point, which may be an adapter or a full model.
    if not settings.stages:
        start = request.start
        is_adapter = start and Path(start, "adapter_config.json").is_file()
        snapshots["start"] = (
            backend.read_adapter(str(start)) if is_adapter else backend.base_weights
        )
    state = State(
        backend.snapshot(), revision, snapshots=snapshots, log_sizes=directory.log_sizes()
    )
    if request.trained_in:
        state.results.update(_earlier_results(request.trained_in, settings))
    return with_given_adapter(state, request, backend)


def _earlier_results(run: Path, settings: Settings) -> dict[str, Any]:
    """Return what a new evaluation keeps from a run: its count of verdicts and range of scores."""
    summary, run_settings = read_summary(run), stored_settings(run)
    final = summary.get("final") or {}
    is_another_look = bool(final) and verdict_settings(run_settings) != verdict_settings(settings)
    known = {"earlier_verdicts": summary.get("earlier_verdicts", 0) + is_another_look}
    if (run_settings.game_file, run_settings.game) == (settings.game_file, settings.game):
        games = {"": final, **final.get("games", {})}
        known["earlier_ranges"] = {name: result.get("range", []) for name, result in games.items()}
    return known


def with_given_adapter(state: State, request: RunRequest, backend: Backend) -> State:
    """Add snapshots of the adapter passed to --adapter, and of any SFT adapter that the KL needs.

    They are read at once, because the adapter may be a checkpoint that will soon be deleted.
    """
    settings = request.settings
    adapter = settings.adapter if settings.stages else request.loaded
    if not adapter or LOADED in state.snapshots:
        return state
    folders = {LOADED: Path(adapter)}
    for name in map(seat_name, range(1, MOST_SEATS)):
        folders[f"{LOADED}/{name}"] = Path(adapter, name)
    trained = [stage for stage in settings.stages if stage.steps]
    uses_start_as_reference = any(
        getattr(stage, "kl_reference", None) == "start" for stage in trained
    )
    if uses_start_as_reference and trained[0].kind != "sft":
        folders["warm_start"] = warm_start_of(Path(adapter))
        backend.say(f"  KL reference: the SFT adapter {folders['warm_start']}")
    read = {
        name: backend.read_adapter(str(path)) for name, path in folders.items() if path.is_dir()
    }
    return replace(state, snapshots=state.snapshots | read)
