"""What released versions wrote opens, resumes and is reused. stored/write.py made the archives."""

import json
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import playtune
from helpers import ROOT, read_json, read_lines, relative_error, run_cli, settings_for
from playtune.config.settings import Settings
from playtune.games import plugins
from playtune.storage import migrate
from playtune.storage.documents import flat, require_config
from playtune.storage.resume import changed_settings
from stored.write import ABLATION, HEALING, with_a_function

of_the_second = pytest.mark.parametrize("release", ["343fcbe"])
of_each = pytest.mark.parametrize("release", ["5ba6d0b", "343fcbe"])


@pytest.fixture
def release():
    return "5ba6d0b"


@pytest.fixture
def runs(release, tmp_path, monkeypatch):
    with tarfile.open(ROOT / f"tests/stored/{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Path("runs")


def adapter(folder):
    return torch.cat(
        [e.flatten() for e in load_file(folder / "adapter_model.safetensors").values()]
    )


@of_each
def test_every_setting_is_a_released_one_or_is_listed_as_added(runs):
    [ablated] = runs.glob("*_ablation_*/default/seed0")
    for run in (runs / "finished", ablated, *runs.glob("healed")):
        stored = require_config(run)["settings"]
        today = settings_for(recipe=stored["recipe"]).model_dump()
        added = dict(flat(today)).keys() - dict(flat(stored)).keys()
        assert {key for key in added if "game." not in key} == set()


@of_each
def test_a_finished_run_opens_in_every_command(runs, capsys):
    run = runs / "finished"
    before = read_json(run / "summary.json")
    assert run_cli("v2_phase_all", "--resume", "--out", run) == 0
    assert "has finished already" in capsys.readouterr().out
    assert run_cli("report", run) == run_cli("export", run) == 0
    assert read_json(run / "summary.json")["export"]["distances"]["merged"] < 0.01
    assert require_config(run)["settings"]["export_precision"] == "auto"
    assert run_cli("eval", run, "--out", "again") == 0
    again = read_json(Path("again/summary.json"))["final"]
    assert again["score"]["mean"] == pytest.approx(before["final"]["score"]["mean"])
    kept = read_json(run / "summary.json")
    assert (kept["verdict"], kept["final"]["vs"]) == (before["verdict"], before["final"]["vs"])
    assert run_cli("ask", run, "Oil falls") == 0
    assert "Action: " in capsys.readouterr().out
    assert run_cli("compare", run, run) == 0
    assert "Playing" not in capsys.readouterr().out  # its stored games are used


@pytest.mark.parametrize(
    ("recipe", "killed", "unbroken", "first", "last"),
    [
        ("v2_phase_all", "killed", "finished", "phase1", ["phase2"]),
        ("ipd_adalign", "two_seats_killed", "two_seats", "sft", ["play", "play/second"]),
    ],
)
def test_a_killed_run_ends_as_its_release_would_have(runs, recipe, killed, unbroken, first, last):
    command = recipe, "--resume", "--out", runs / killed
    assert run_cli(*command) == 0
    start = adapter(runs / unbroken / "adapters" / first)
    for name in last:
        ours, theirs = (adapter(runs / run / "adapters" / name) for run in (killed, unbroken))
        assert relative_error(ours - start, theirs - start) < 0.01  # processors round differently
    ours, theirs = (read_lines(runs / run / "metrics.jsonl") for run in (killed, unbroken))
    assert [each["step"] for each in ours] == [each["step"] for each in theirs]
    # Sooner or later rounding tips one draw, so the last stage is compared at its first step.
    at = [each["stage"] for each in ours].index(ours[-1]["stage"])
    norms = [each[at]["scalars"]["grad_norm"] for each in (ours, theirs)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    stored = read_json(runs / killed / "config.json")["settings"]
    assert stored["stages"][-1]["importance_cap"] == 0
    assert run_cli(*command) == 0  # the configuration that it has rewritten is accepted too


def test_a_later_setting_cannot_be_changed_in_a_begun_run(runs, capsys):
    change = ["--set", "grpo.importance_cap=2"]
    assert run_cli("v2_phase_all", "--resume", "--out", runs / "killed", *change) == 2
    assert "phase1.importance_cap was 0 and is now 2" in capsys.readouterr().err


@of_each
@pytest.mark.slow
def test_an_ablation_is_found_again_and_takes_another_seed(runs, capsys):
    [out] = runs.glob("*_ablation_*")
    before = read_json(out / "ablation.json")
    assert run_cli(*ABLATION.split()) == 0
    assert "4 of 4 runs have finished already" in capsys.readouterr().out
    assert read_json(out / "ablation.json") == before
    assert run_cli(*ABLATION.split(), "--seeds", 3) == 0
    assert list(runs.glob("*_ablation_*")) == [out]
    first, added = (require_config(out / f"cool/seed{seed}")["settings"] for seed in (0, 2))
    assert added == first | {"seed": 2}


def test_a_gold_store_is_kept_and_trained_on(runs, capsys):
    assert run_cli("gold", *HEALING.split(), "--out", runs / "gold") == 0
    assert "The teacher has played" not in capsys.readouterr().out
    assert run_cli(*HEALING.split(), "--set", "heal.gold=runs/gold", "--out", "run") == 0
    ours, theirs = (read_lines(run / "metrics.jsonl")[0] for run in (Path("run"), runs / "healed"))
    assert ours["scalars"]["gold_loss"] == pytest.approx(theirs["scalars"]["gold_loss"], rel=1e-3)


def test_a_run_of_a_later_release_asks_for_an_upgrade(runs, capsys):
    config = read_json(file := runs / "killed/config.json")
    config["format"] = migrate.FORMAT + 1
    file.write_text(json.dumps(config))
    assert run_cli("v2_phase_all", "--resume", "--out", runs / "killed") == 2
    assert "Upgrade playtune" in capsys.readouterr().err


def test_a_finished_run_takes_more_steps_by_its_own_defaults(runs):
    run = runs / "finished"
    before = require_config(run)["settings"]["stages"][-1]
    assert run_cli("v2_phase_all", "--resume", "--out", run, "--steps", before["steps"] + 1) == 0
    after = require_config(run)["settings"]["stages"][-1]
    assert after == before | {"steps": before["steps"] + 1} and after["mask_truncated"] is True
    stages = [each["stage"] for each in read_lines(run / "metrics.jsonl")]
    assert stages.count("phase3") == after["steps"]
    assert read_json(run / "summary.json")["final"]["seen"] is None


@of_the_second
def test_a_killed_run_of_the_second_release_ends_as_its_unbroken_one(runs):
    assert run_cli("v2_phase_all", "--resume", "--out", runs / "killed") == 0
    ours, theirs = (read_lines(runs / run / "metrics.jsonl") for run in ("killed", "finished"))
    assert [each["step"] for each in ours] == [each["step"] for each in theirs]
    # Step 126 is the first that is taken again. Later, rounding may tip a draw.
    for name in ("rollout/reward/mean", "grad_norm", "train/update_norm"):
        assert ours[125]["scalars"][name] == pytest.approx(theirs[125]["scalars"][name], rel=1e-2)


@of_the_second
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("extended", "v2_phase_all"),
        ("tools", "calculator"),
        ("trust_and_split", "trust_and_split"),
        ("thinking", "gsm8k"),
        ("mixture", "runs/mixture.py"),
    ],
)
def test_each_kind_of_run_repeats_its_final_games_and_takes_more_steps(runs, name, recipe):
    run, trust = runs / name, "--trust-code"  # the mixture's recipe lies beside its run
    assert run_cli("report", run) == run_cli("eval", run, "--out", "again", trust) == 0
    then, now = (playtune.load_run(each).episodes() for each in (run, "again"))
    for old, new in zip(then.turns, now.turns, strict=True):
        assert [old[0][key] for key in ("messages", "prompt_tokens")] == [
            new[0][key] for key in ("messages", "prompt_tokens")
        ]
    assert (then.text == now.text).mean() > 0.7  # processors round differently
    last = require_config(run)["settings"]["stages"][-1]
    assert run_cli(recipe, "--resume", "--out", run, "--steps", last["steps"] + 1, trust) == 0
    assert playtune.load_run(run).summary["stages"][-1]["steps"] == last["steps"] + 1


@of_the_second
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its fingerprint is of 3.11's bytecode")
def test_a_run_with_a_function_as_its_reward_takes_more_steps(runs):
    result = with_a_function("runs/function", steps=3, resume=True)
    assert result.metrics()["rewards/brevity/mean"].notna().sum() == 2 + 2 + 3


@of_each
def test_every_bundled_file_of_a_stored_run_has_a_version(runs):
    names = {name for kind in ("game", "reward") for name in plugins.bundled(kind)}
    for file in runs.rglob("config.json"):
        if "fingerprints" in (stored := read_json(file)):
            paths = [Path(path) for path in stored["fingerprints"]]
            wanted = {p for p in paths if p.parent.name in ("envs", "rewards") and p.stem in names}
            assert wanted and wanted <= set(map(Path, require_config(file.parent)["bundled"]))


def test_a_new_version_of_a_bundled_game_is_named_on_resuming(runs, monkeypatch):
    assert require_config(runs / "killed")["rescored"] == []
    monkeypatch.setattr(plugins, "version_of", lambda path: 1 + (path.stem == "portfolio"))
    changes = require_config(runs / "killed")["rescored"]
    assert changes == ["the game portfolio was version 1 and is now 2"]


@of_each
def test_an_earlier_run_of_openspiel_keeps_its_board_and_its_opponent(runs):
    config = read_json(file := runs / "finished/config.json")
    config["settings"] |= {"game_file": "openspiel", "game": {}}
    file.write_text(json.dumps(config))
    game = require_config(runs / "finished")["settings"]["game"]
    assert game == {"board": "grid", "evaluate_against": ["random"]}


def test_rewards_that_were_stored_as_typed_are_not_taken_for_a_change(runs):
    config = read_json(file := runs / "killed/config.json")
    config["settings"]["stages"][-1]["rewards"] = ["format:1", "regret:0.50"]
    file.write_text(json.dumps(config))
    config = require_config(runs / "killed")
    assert changed_settings(config, Settings(**config["settings"])) == ([], [])


def test_an_ablation_of_the_first_release_goes_on_although_the_recipe_has_changed(runs, capsys):
    [out] = runs.glob("*_ablation_*")
    for file in out.rglob("config.json"):  # as if the recipe had had another learning rate
        file.write_text(
            file.read_text().replace('"learning_rate": 0.001', '"learning_rate": 0.002')
        )
    renamed = out.rename(runs / "quickstart_ablation_000000")
    assert run_cli(*ABLATION.split()) == 0
    shown = capsys.readouterr().out
    assert f"began this ablation in {renamed}" in shown and "4 of 4 runs have finished" in shown
    assert "learning_rate was 0.002 and is now 0.001" in shown
    assert list(runs.glob("*_ablation_*")) == [renamed]
