"""Whole commands, each in a process of its own that finds the fake card."""

import subprocess
import sys
import time

from helpers import read_json, read_lines, run_python, sets
from listing_games import write_game


def smoke(recipe, out, *settings):
    return [
        "-m",
        "playtune",
        recipe,
        "--profile",
        "smoke",
        "--out",
        out,
        *sets("backend=gpu", *settings),
    ]


def killed_after(step, command, out):
    """Returns the steps that it had logged."""
    log, metrics = out.with_name("killed.log"), out / "metrics.jsonl"
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, *command], stdout=file, stderr=file)
    while not (metrics.exists() and metrics.read_text().count("\n") >= step):
        assert process.poll() is None, log.read_text()[-6000:]
        time.sleep(0.02)
    process.kill()
    process.wait()
    return read_lines(metrics)


def curriculum(out, *settings):
    """v2_phase_all, killed in its last phase and resumed. Returns the GRPO steps' scalars."""
    sizes = ["sft.steps=100", "sft.batch_size=4", "grpo.steps=2", "phase3.steps=5"]
    sizes += [
        "validation_games=4",
        "final_games=16",
        "checkpoint_every=105",
        "checkpoint_minutes=0",
    ]
    command = smoke("v2_phase_all", out, *sizes, "phase2.kl_weight=0.1", *settings)
    before = killed_after(107, command, out)
    assert "Resuming after step 105" in run_python(*command, "--resume", cwd=out.parent)
    after = read_lines(out / "metrics.jsonl")
    assert [each["step"] for each in after] == list(range(1, 110))
    for first, again in zip(before[105:107], after[105:107], strict=True):
        assert first["time"] != again["time"]
        for name in ("rollout/reward/mean", "grad_norm", "train/update_norm", "train/adapter_norm"):
            assert first["scalars"][name] == again["scalars"][name], name

    summary, log = read_json(out / "summary.json"), (out / "training.log").read_text()
    assert "ok  a trial step at the longest lengths trains the adapter" in log
    assert "ok  the sampler follows a changed adapter" in log
    assert "Prefix sharing is o" in log and "it failed" not in log
    assert summary["status"] == "finished" and f"Verdict: {summary['verdict']}" in log
    assert summary["final"]["valid_rate"] > 0.8 and summary["final"]["vs"]["base"]["lo"] > 0
    distances = summary["export"]["distances"]
    assert distances["merged"] < 0.02 and distances["base"] > 0.5
    steps = [each["scalars"] for each in after[100:]]
    assert all(each["train/mismatch/k3_kl"] < 0.002 for each in steps)
    assert sum(each["train/update_norm"] > 0 for each in steps) >= 5
    return steps


def heals(out, *settings):
    """A teacher beside its pruned student."""
    script = (  # in the usual tiny model, pruning costs less than bf16's noise
        "import pathlib, safetensors.torch as s; from playtune.models import random_qwen3\n"
        "random_qwen3.build_random_model(pathlib.Path('model'), ['What is 1 + 2?'])\n"
        "found = s.load(open(file := 'model/model.safetensors', 'rb').read())\n"
        "s.save_file({k: v * 20 if 'down_proj' in k else v for k, v in found.items()}, file)"
    )
    run_python("-c", script, cwd=out.parent)
    settings = "model=model", "validation_games=0", "final_games=128", "steps=24", *settings
    run_python(*smoke("distill_heal", out, *settings), cwd=out.parent)
    summary = read_json(out / "summary.json")
    assert summary["final"]["reverse_kl"]["fall"]["lo"] > 0
    assert summary["export"]["distances"]["merged"] < summary["export"]["distances"]["base"] / 2
    return (out / "training.log").read_text()


def learns_a_game(out, *settings):
    """A game's file alone, by legal moves, playouts and Muon. It is then decoded freely."""
    game = write_game(out.parent, "RaceToSix")
    run_python(*smoke(game, out, "validation_games=0", "export=false", *settings), cwd=out.parent)
    final = read_json(out / "summary.json")["final"]
    assert final["valid_rate"] == 1 and final["vs"]["random_play"]["mean"] > 0.2, final
    return (out / "training.log").read_text()
