"""Looks for false alarms and inexact resumes, on whole `smoke` runs in fresh processes."""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_TIMES = ("time", "_ms", "seconds", "_per_sec", "goodput/", "memory/")


def start(out: Path, *options: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "playtune", "v2_phase_all", "--profile", "smoke"]
    return subprocess.Popen([*command, "--out", out, *options], stdout=subprocess.DEVNULL)


def outcome(run: Path) -> dict[str, Any]:
    """All that a run stores and that must not depend on interruptions."""

    def timeless(values: dict[str, Any]) -> dict[str, Any]:
        return {key: values[key] for key in values if not any(part in key for part in _TIMES)}

    files = [*run.glob("episodes/*"), *run.glob("[af]*/**/*.safetensors")]
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {
        **{str(file.relative_to(run)): file.read_bytes() for file in files},
        "metrics": [(line["step"], line["stage"], timeless(line["scalars"])) for line in lines],
        "summary": timeless(json.loads((run / "summary.json").read_text())),
    }


def healthy_seeds(folder: Path, count: int) -> int:
    failures = 0
    for seed in range(count):
        status = start(folder / str(seed), "--seed", str(seed)).wait()
        warnings = json.loads((folder / str(seed) / "summary.json").read_text())["warnings"]
        print(f"seed {seed}: status {status}, warnings {[each['check'] for each in warnings]}")
        failures += status != 0
    return failures


def kills(folder: Path, count: int) -> int:
    """Frequent checkpoints, so that some kills land in a save; and state between steps to lose."""
    flags = ["checkpoint_every=3", "phase2.kl_weight=0.1", "phase3.updates_per_rollout=2"]
    options = [part for flag in flags for part in ("--set", flag)]
    began = time.monotonic()
    assert start(folder / "unbroken", *options).wait() == 0
    length, expected = time.monotonic() - began, outcome(folder / "unbroken")
    rng, failures, number = random.Random(0), 0, 0
    while number < count:
        run, moment = Path(tempfile.mkdtemp(dir=folder)), rng.uniform(0, length)
        process = start(run, *options)
        time.sleep(moment)
        process.kill()
        if process.wait() != -signal.SIGKILL:
            continue  # it had ended
        number += 1
        drafts = [each.name for each in run.glob("scratch/drafts/**/*-step*")]
        last = max((each.name for each in run.glob("checkpoints/*")), default="none")
        is_same = start(run, *options, "--resume").wait() == 0 and outcome(run) == expected
        where = f"checkpoint {last}" + (f", while saving {drafts[0]}" if drafts else "")
        print(f"kill at {moment:4.1f} s ({where}): {'same' if is_same else 'DIFFERENT'}")
        failures += not is_same
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["seeds", "kills"])
    parser.add_argument("--count", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="playtune-robustness-") as name:
        trial = healthy_seeds if arguments.trial == "seeds" else kills
        failed = trial(Path(name), arguments.count)
    print(f"{failed} of {arguments.count} failed")
    sys.exit(bool(failed))
