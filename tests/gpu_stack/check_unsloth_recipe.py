"""Whole recipes as on a T4 without vLLM: fp16, and Unsloth's own decoding."""

import os

from commands import curriculum, heals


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


def test_a_student_is_healed_in_full(tmp_path):
    log = heals(tmp_path / "run", "full_training=true", "heal.learning_rate=2e-4")
    assert "cannot train in full beside vLLM" in log
