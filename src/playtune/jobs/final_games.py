"""Finds the stored final games of the models to compare, and starts jobs to play the rest."""

from dataclasses import replace
from pathlib import Path

from playtune.evaluation.stored import verdict_settings
from playtune.jobs.queue import JOBS, LocalScheduler, run_all
from playtune.pipeline.request import RunRequest
from playtune.pipeline.targets import EvalTarget, stored_settings
from playtune.plan import make_plan
from playtune.storage.claims import held, next_free, require_empty
from playtune.storage.documents import flat, read_summary, require_config
from playtune.storage.resume import files_not_among
from playtune.utils.errors import TrainingStopped
from playtune.utils.terminal import show


def with_final_games(
    targets: list[EvalTarget], requests: list[RunRequest], out: Path | None
) -> tuple[list[Path], Path | None]:
    """Return the directory that holds each target's final games, and the output directory.

    Missing games are played and stored in `out`. If `out` is needed but is None, a new directory is
    chosen.
    """
    pairs = zip(targets, requests, strict=True)
    runs = [target.run if _has_played(target, request) else None for target, request in pairs]
    if None in runs:
        if out and out.exists():
            require_empty(out)
        with held(out := out or next_free("compare"), marker=JOBS):
            missing = [
                replace(request, out=out / str(index + 1))
                for index, request in enumerate(requests)
                if not runs[index]
            ]
            show(f"Playing the final games. The results go to {out}")
            scheduler = LocalScheduler(requests[0].settings.backend == "gpu", None)
            if failures := run_all(missing, out, scheduler, show):
                cause = next(iter(failures.values())).removeprefix("Stopped: ")
                raise TrainingStopped(f"A model could not play the final games: {cause}")
    return [run or Path(str(out), str(index + 1)) for index, run in enumerate(runs)], out


def _has_played(target: EvalTarget, request: RunRequest) -> bool:
    """Return whether the run has played the requested games, with the game's files unchanged."""
    files = (plan := make_plan(request.settings)).fingerprints(with_weights=False)
    if not target.run or not target.is_whole_run or require_config(target.run)["rescored"]:
        return False
    stored, summary = stored_settings(target.run), read_summary(target.run)
    is_unchanged = not files_not_among(files, require_config(target.run)["fingerprints"])
    then, now = (dict(flat(settings.model_dump())) for settings in (stored, request.settings))
    is_as_asked = all(then.get(key) == now.get(key) for key in dict(request.flags))
    if (
        plan.game.is_scored_by_rewards
        and stored.scoring_rewards != request.settings.scoring_rewards
    ):
        return False
    has_same_games = verdict_settings(stored) == verdict_settings(plan.settings)
    return bool(summary.get("final")) and has_same_games and is_unchanged and is_as_asked
