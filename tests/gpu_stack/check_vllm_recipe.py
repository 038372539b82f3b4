"""Whole commands as on an A100: bf16, and vLLM in standby as the sampler."""

import subprocess
import sys

from commands import curriculum, heals, learns_a_game
from helpers import read_json
from playtune.diagnostics.doctor.runner import FULL


def test_doctor_full_passes_and_a_recipe_learns(tmp_path, record_property):
    command = ["doctor", "--full", "--profile", "l40s", "--model", "tiny-qwen3", "--minutes", "40"]
    command += ["--json", tmp_path / "doctor.json"]
    # There is no driver, and check_vllm_engine.py runs `speed` at a size that an interpreter can.
    command += [f"--only={name}" for name in FULL if name not in ("machine", "speed")]
    ended = subprocess.run(
        [sys.executable, "-m", "playtune", *command], capture_output=True, text=True
    )
    checks = read_json(tmp_path / "doctor.json")["checks"]
    assert all(each["passed"] for each in checks.values()), ended.stdout
    assert len(checks) == 9 and "vLLM, 144 answers at once" in checks["load"]["seen"]
    record_property("learned_score", checks["learning"]["figures"]["score"]["mean"])


def test_the_curriculum_survives_a_kill(tmp_path):
    steps = curriculum(tmp_path / "run")
    assert all(each["train/mismatch/truncated"] < 0.01 for each in steps)
    assert (
        "bfloat16, sampling with vLLM, 128 answers at once"
        in (tmp_path / "run/training.log").read_text()
    )


def test_a_game_of_legal_moves_is_learned(tmp_path):
    assert "sampling with vLLM" in learns_a_game(tmp_path / "run")


def test_a_student_is_healed(tmp_path):
    assert "sampling with vLLM" in heals(tmp_path / "run")
