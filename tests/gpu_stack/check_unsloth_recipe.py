"""Whole recipes as on a T4 without vLLM: fp16, and Unsloth's own decoding."""

import os

from commands import curriculum, heals, learns_a_game, smoke
from helpers import read_json, read_lines, run_python, write_toy_recipe


def test_the_curriculum_survives_a_broken_torchaudio_and_a_kill(tmp_path, monkeypatch):
    """Colab's torchaudio can be built for another CUDA, and vLLM then fails to import."""
    (tmp_path / "torchaudio-2.11.0.dist-info").mkdir()
    (tmp_path / "torchaudio-2.11.0.dist-info/METADATA").write_text(
        "Name: torchaudio\nVersion: 2.11.0"
    )
    (tmp_path / "torchaudio.py").write_text(
        "raise RuntimeError('PyTorch and TorchAudio were compiled with different CUDA versions')"
    )
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{tmp_path}")
    steps = curriculum(tmp_path / "run", "sampler=vllm_or_model")
    assert not any("train/mismatch/truncated" in each for each in steps)
    log = (tmp_path / "run/training.log").read_text()
    assert "float16, sampling with the model itself" in log
    assert "different CUDA versions; try: pip uninstall torchaudio" in log


def test_a_game_of_legal_moves_is_learned(tmp_path):
    assert "float16" in learns_a_game(tmp_path / "run", "sampler=model")


def test_a_student_is_healed_in_full(tmp_path):
    log = heals(tmp_path / "run", "full_training=true", "heal.learning_rate=2e-4")
    assert "cannot train in full beside vLLM" in log


def test_the_export_of_a_4bit_run_plays_the_final_games_itself(tmp_path):
    write_toy_recipe(tmp_path)
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{{ 'Colour:' if add_generation_prompt }}"
    settings = ["load_in_4bit=true", "sampler=model", f"chat_template={template}", "steps=0"]
    settings += ["game.right_every=1", "sft.steps=20", "validation_games=0", "final_games=8"]
    run_python(*smoke("colours.py", out := tmp_path / "run", *settings), cwd=tmp_path)
    summary = read_json(out / "summary.json")
    log = (out / "training.log").read_text()
    assert "4-bit" in log and "tried on the CPU" not in log and not summary["warnings"], log
    assert summary["final"]["score"]["mean"] == summary["export"]["final"]["score"]["mean"] == 1
    answers = [game["turns"][0]["text"] for game in read_lines(out / "episodes/export.jsonl")]
    assert answers == ["blue", "green"] * 4
    card = (out / "final_merged/README.md").read_text()
    assert "The export itself, on the same 8 games: score +1.000" in card
    assert template in (out / "final_merged/chat_template.jinja").read_text()
