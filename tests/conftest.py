import os

import pytest

from helpers import run_cli

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from playtune.model.random_qwen3 import build_random_model

    folder = tmp_path_factory.mktemp("tiny")
    build_random_model(folder, ["The quick brown fox jumps over the lazy dog.", "Say the colour."])
    return folder


@pytest.fixture(scope="session")
def chat(tiny_model):
    from transformers import AutoTokenizer

    from playtune.model.chat import Chat

    return Chat(AutoTokenizer.from_pretrained(tiny_model))


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "smoke run"
    assert run_cli("v2_phase_all", "--profile", "smoke", "--out", out) == 0
    return out
