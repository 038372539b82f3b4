"""A run from someone else: its code needs consent, and its faults get a message."""

import json
import shutil
from contextlib import nullcontext
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

import playtune
from helpers import read_json, run_cli
from playtune.games.plugins import fingerprint
from playtune.storage import trust
from playtune.storage.directory import checkpoint_folders, hashed

GAME = """
from pathlib import Path

from playtune.games import plugins

Path("MARKER").write_text("ran")
Portfolio = plugins.load("game", "portfolio").Portfolio
"""
REWARD = 'open("MARKER", "w").close()\ndef reward(episode): return 0.0\n'


@pytest.fixture
def copied(smoke_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(smoke_run, tmp_path / "download/run")


def name_game(run, file, as_written=None, recorded=False):
    file.write_text(GAME)
    config = read_json(run / "config.json")
    config["settings"]["game_file"] = str(as_written or file)
    config["fingerprints"] |= {str(file): fingerprint(file)} if recorded else {}
    (run / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "command",
    [["ask", "RUN", "Oil"], ["eval", "RUN"], ["compare", "RUN", "RUN"], ["export", "RUN"]],
)
@pytest.mark.parametrize("place", ["download/run/game.py", "download/game.py"])
def test_code_that_came_with_a_run_is_not_run(copied, tmp_path, capsys, command, place):
    name_game(copied, tmp_path / place, place, recorded="run/" in place)
    assert run_cli(*(copied if each == "RUN" else each for each in command)) == 2
    error = capsys.readouterr().err
    assert str(tmp_path / place) in error and "--trust-code" in error
    assert not (tmp_path / "MARKER").exists()


def test_nor_through_a_link_or_one_of_its_adapters(copied, tmp_path):
    (copied / "link.py").symlink_to(tmp_path / "game.py")
    name_game(copied, tmp_path / "game.py", copied / "link.py")
    assert run_cli("ask", copied / "adapters/sft", "Oil") == 2
    assert not (tmp_path / "MARKER").exists()


def test_nor_by_resuming(copied, tmp_path):
    (copied / "bonus.py").write_text(REWARD)
    config = read_json(copied / "config.json")
    config["settings"]["stages"][-1]["rewards"].append(f"{copied}/bonus.py")
    (copied / "config.json").write_text(json.dumps(config))
    assert run_cli("v2_phase_all", "--resume", "--out", copied) == 2
    with pytest.raises(playtune.ConfigError, match="--trust-code"):
        playtune.train("v2_phase_all", resume=True, out=copied)
    assert not (tmp_path / "MARKER").exists()


@pytest.mark.parametrize(
    ("place", "recorded", "flags"),
    [
        ("download/run/game.py", False, ["--trust-code"]),
        ("download/game.py", True, []),  # where it was trained
        ("game.py", False, []),  # in one's project, which has moved
    ],
)
def test_trusted_and_own_code_is_named_and_run(copied, tmp_path, capsys, place, recorded, flags):
    name_game(copied, tmp_path / place, place, recorded)
    assert run_cli("ask", copied, "Oil", *flags) == 0
    assert capsys.readouterr().out.startswith(f"Loading the game {tmp_path / place}\n")
    assert (tmp_path / "MARKER").exists()


def without_a_weight(folder):
    file = folder / "adapter_model.safetensors"
    save_file({name: each.clone() for name, each in list(load_file(file).items())[1:]}, file)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda own: torch.save({"steps": Fraction(1)}, own / "state.pt"), "more than tensors"),
        (lambda own: torch.save({"novel": 1}, own / "state.pt"), "novel"),
        (lambda own: (own / "adapter_model.safetensors").write_bytes(b"junk"), "cannot be loaded"),
        (without_a_weight, "does not fit the model"),
    ],
)
def test_a_checkpoint_that_cannot_be_loaded_is_not_advised(copied, capsys, spoil, cause):
    [folder] = checkpoint_folders(copied)
    spoil(folder)
    hashes = {name: fingerprint(folder / name) for name in hashed(folder)}
    (folder / "checkpoint.json").write_text(json.dumps({"format": 2, "sha256": hashes}))
    (copied / "summary.json").unlink()
    for command in (["export", copied], ["v2_phase_all", "--resume", "--out", copied]):
        assert run_cli(*command) == 2
        error = capsys.readouterr().err
        assert cause in error and "--adapter" in error
        assert "--resume" not in error and "Traceback" not in error
    assert checkpoint_folders(copied) == [folder]


@pytest.mark.parametrize(
    ("settings", "variable", "is_refused"),
    [
        ({"game": {"url": "wss://other.invalid"}}, "PLAYTUNE_GAME_KEY", True),
        ({"game": {"games": {"a": ["x", {"url": "http://a.invalid"}]}}}, "PLAYTUNE_GAME_KEY", True),
        ({"game": {"url": "http://127.0.0.1.invalid"}}, "PLAYTUNE_GAME_KEY", True),
        ({"game": {"url": "http://127.0.0.1:8000"}}, "PLAYTUNE_GAME_KEY", False),
        ({"game": {"url": "https://other.invalid"}}, "PLAYTUNE_API_KEY", False),
        ({"model": "https://other.invalid/v1#m"}, "PLAYTUNE_API_KEY", True),
        (
            {"stages": [{"name": "a", "opponents": ["http://a.invalid#m"]}]},
            "PLAYTUNE_API_KEY",
            True,
        ),
    ],
)
def test_a_server_that_a_run_names_gets_no_key_without_consent(
    monkeypatch, tmp_path, settings, variable, is_refused
):
    config = {"settings": settings, "flags": [], "fingerprints": {}}
    monkeypatch.setattr(trust, "read_config", lambda _: config)
    monkeypatch.setenv(variable, "a-key-for-the-test")
    refusal = pytest.raises(playtune.ConfigError, match=f"{variable}.*--trust-code")
    with refusal if is_refused else nullcontext(), trust.guarding_run_code([tmp_path], False):
        pass
    with trust.guarding_run_code([tmp_path], True):
        pass
