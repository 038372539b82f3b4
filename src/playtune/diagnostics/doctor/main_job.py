"""Runs a short `v2_phase_all` on the tiny random Qwen3, through to its verdict and export."""

from pathlib import Path
from statistics import median

from playtune.config.settings import Settings
from playtune.diagnostics.doctor.process import Clock, Process
from playtune.diagnostics.doctor.results import Check
from playtune.evaluation.table import show_interval
from playtune.storage.documents import is_finished, read_summary
from playtune.utils.files import read_lines

# The warm start is long enough to teach the answer format, without which GRPO has no signal.
_SIZES = {
    "sft.steps": 100,
    "sft.batch_size": 4,
    "grpo.steps": 3,
    "validation_games": 4,
    "final_games": 16,
}


def main_job(settings: Settings, folder: Path, clock: Clock) -> Check:
    out = folder / "main_job"
    overrides = settings.model_dump(include={"backend", "sampler"}) | _SIZES
    command = "playtune", "v2_phase_all", "--profile", "smoke", "--out", out
    flags = [f"--set={key}={value}" for key, value in overrides.items()]
    with Process(folder / "main_job.log", clock, *command, *flags) as process:
        if failure := process.wait_for(lambda: is_finished(out)):
            return failure
    return judge(out)


def judge(run: Path) -> Check:
    """Check that the stages and the export worked.

    Any verdict passes, since so few steps cannot prove a gain from GRPO.
    """
    summary = read_summary(run)
    final, export = summary["final"], summary["export"]
    steps = list(read_lines(run / "metrics.jsonl"))
    by_stage = {
        name: [step["scalars"] for step in steps if step["stage"] == name]
        for name in (stage["name"] for stage in summary["stages"])
    }
    faults = [
        f"{name} never moved the adapter"
        for name, logged in by_stage.items()
        if not any(scalars["train/update_norm"] for scalars in logged)
    ]
    if not (final["vs"]["base"]["lo"] or 0) > 0:
        faults.append("the trained model does not beat the random one")
    if not export["distances"]:
        faults.append("the export was not verified")
    seen = (
        f"after {len(steps)} steps, {final['valid_rate']:.0%} of the answers are valid, the score "
        f"is {show_interval(final['vs']['base'])} against the random model's, and the verdict is "
        f"{summary['verdict']}"
    )
    step_seconds = {
        name: median(scalars["step_time_ms"] for scalars in logged) / 1000
        for name, logged in by_stage.items()
        if logged
    }
    return Check(
        not faults,
        "\n".join([*faults, seen]),
        {name: summary[name] for name in ("verdict", "export", "warnings")}
        | {name: final[name] for name in ("valid_rate", "score", "vs")}
        | {"step_seconds": step_seconds},
    )
