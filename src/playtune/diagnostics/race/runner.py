"""Runs one race: the warm start, and then each trainer in a fresh process."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from playtune.config.settings import Settings
from playtune.diagnostics.bench import processes
from playtune.diagnostics.bench.results import PeerSettings
from playtune.diagnostics.race.results import Finish, RaceJob, summarise
from playtune.diagnostics.race.tasks import PEER_LEARNING_RATES
from playtune.utils.errors import ConfigError
from playtune.utils.terminal import show

CAP = 5  # The other trainers are stopped at this multiple of playtune's time.


def race(
    settings: Settings, plain_settings: Settings, mark: float, scratch: Path
) -> dict[str, Any]:
    job = RaceJob(settings, mark, scratch)
    start = _apart("ours:warm_start", job)
    show(f"  The warm start scores {start:.3f}, and the mark is {mark:g}.")
    if start >= mark:
        raise ConfigError("The warm start already reaches the mark. Pass a higher --mark.")
    ours = _shown("playtune", _apart("ours:train", job))
    job = replace(
        job, settings=plain_settings, cap=ours.cost.seconds * (CAP if ours.reached else 1)
    )
    plain, stock = _shown("plain", _apart("ours:train", job)), []
    how = PeerSettings.untuned(settings, job.stage.answers_per_step, job.stage.group_size)
    for rate in PEER_LEARNING_RATES:
        finish = _apart("ours:judge", job, _apart("stock:train", job, how, rate), rate)
        stock.append(_shown(f"stock, at a learning rate of {rate:g}", finish))
        if finish.reached:  # Another learning rate matters only if it is sooner.
            job = replace(job, cap=finish.cost.seconds)
    return summarise(mark, start, ours, plain, stock)


def _apart(function: str, job: RaceJob, *more: Any) -> Any:
    name = f"playtune.diagnostics.race.{function}"
    return processes.apart(job.settings, job.scratch, name, job, *more)


def _shown(label: str, finish: Finish) -> Finish:
    outcome, cost = "reached the mark" if finish.reached else "was stopped", finish.cost
    scores = ", ".join(f"{score:.2f}" for score in list(finish.scores.values())[-5:])
    when = f"at step {cost.steps}, after {cost.seconds:.0f} s of training"
    show(f"  {label}: {outcome} {when}. Its latest scores were {scores}.")
    return finish
