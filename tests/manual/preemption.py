"""Pre-empts a job of an ablation on Slurm, and checks that it ends as an undisturbed one does.

sudo bash tests/manual/slurm_on_loopback.sh bash run.sh python tests/manual/preemption.py requeue
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The arms differ in what changes no weight, so they share no run, and must end alike.
ABLATION = "ablate quickstart --profile cpu --seeds 1 --arm cut --arm whole=keep_checkpoints=3"


def preempted(out: Path, partition: str) -> bool:
    command = [sys.executable, "-m", "playtune", *ABLATION.split(), "--out", str(out)]
    with subprocess.Popen([*command, "--slurm", partition]) as ablation:
        while ablation.poll() is None and not list(out.glob("cut/seed0/checkpoints/*-step25")):
            time.sleep(0.1)
        urgent = ["sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=sleep 2"]
        subprocess.run(urgent, check=True)
    log = (out / "cut/seed0/training.log").read_text()
    print(*(line for line in log.splitlines() if line.startswith(("Stop", "Resum"))), sep="\n")
    cut, whole = (each.read_bytes() for each in out.glob("*/seed0/adapters/learn/*.safetensors"))
    failures = json.loads((out / "ablation.json").read_text())["failures"]
    return "Resuming after step" in log and cut == whole and not failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("partition", choices=["requeue", "cancel"])
    with tempfile.TemporaryDirectory(prefix="playtune-preemption-") as folder:
        is_same = preempted(Path(folder), parser.parse_args().partition)
    print(
        "It resumed to the same adapter." if is_same else "It did NOT resume to the same adapter."
    )
    sys.exit(not is_same)
