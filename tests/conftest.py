import gc
import os
from contextlib import chdir

import pytest

from helpers import run_cli, write_toy_recipe

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ.pop("PLAYTUNE_RUN_SH", None)  # no test may install a package
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run in two processes


def pytest_runtest_call():
    """Each trainer has accelerate collect garbage, which would walk all that was ever imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from playtune.models.random_qwen3 import build_random_model

    folder = tmp_path_factory.mktemp("tiny")
    build_random_model(folder, ["The quick brown fox jumps over the lazy dog.", "Say the colour."])
    return folder


@pytest.fixture(scope="session")
def chat(tiny_model):
    from transformers import AutoTokenizer

    from playtune.models.chat import Chat

    return Chat(AutoTokenizer.from_pretrained(tiny_model))


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "smoke run"
    assert run_cli("v2_phase_all", "--profile", "smoke", "--out", out) == 0
    return out


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Runs a user's own recipe, game and reward from the working directory."""
    monkeypatch.chdir(tmp_path)
    write_toy_recipe(tmp_path)
    return lambda *options: run_cli("colours.py", "--profile", "smoke", *options)


@pytest.fixture(scope="session")
def warm_start(tmp_path_factory):
    """A run directory whose `adapters/sft` names the right colour a third of the time."""
    with chdir(folder := tmp_path_factory.mktemp("warm")):
        write_toy_recipe(folder)
        assert run_cli("colours.py", "--profile", "smoke", "--steps", 0, "--out", "run") == 0
    return folder / "run"
