"""The distillation recipes and `quickstart`, through the command line."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import on_call, read_json, read_lines, run_cli, sets, terminate
from playtune.models.backends import cpu
from playtune.storage.directory import RunDirectory
from robustness import outcome

HEAL = ["distill_heal", "--profile", "smoke"]
LOGGED = {"reverse_kl", "gold_loss", "finish_rate", "comp_len", "dropped_truncated", "rep_ratio"}


def cut_and_resumed(run, *options):
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, RunDirectory, "add_metrics", 5, terminate)
        assert run_cli(*options, "--out", run) == 143
    assert run_cli(options[0], "--resume", "--out", run) == 0
    return run


@pytest.fixture(scope="module")
def healed(tmp_path_factory):
    run = tmp_path_factory.mktemp("healed")
    assert run_cli(*HEAL, "--out", run) == 0
    return run


def test_healing_cuts_the_kl_and_the_verdict_goes_by_the_task(healed):
    summary = read_json(healed / "summary.json")
    final, metrics = summary["final"], summary["final"]["metrics"]
    fall = metrics["reverse_kl_start"] - metrics["reverse_kl"]
    assert (
        0
        < final["reverse_kl"]["fall"]["lo"]
        < fall
        == pytest.approx(final["reverse_kl"]["fall"]["mean"])
    )
    assert (summary["verdict"], summary["warnings"]) == ("no_evidence", [])
    assert set(final["vs"]) == {"start", "base", "teacher", "best_constant", "shuffled_answers"}
    assert [each["step"] for each in summary["validation"]] == [0, 12]
    for line in read_lines(healed / "metrics.jsonl"):
        assert line["scalars"].keys() > LOGGED and line["scalars"]["train/mismatch/k3_kl"] < 1e-8
    assert (
        AutoModelForCausalLM.from_pretrained(healed / "final_merged").config.intermediate_size == 64
    )


def test_a_resumed_healing_ends_the_same(healed, tmp_path):
    assert outcome(cut_and_resumed(tmp_path, *HEAL)) == outcome(healed)


def test_ones_own_pruned_model_and_a_written_store_give_the_same(healed, tmp_path, capsys):
    own = [*HEAL, "--model", healed / "pruned_model", "--teacher", healed / "base_model"]
    store = ["--out", tmp_path / "gold", *sets("heal.gold_matches=128")]
    assert run_cli("gold", *own, *store) == run_cli("gold", *own, *store) == 0
    assert run_cli("gold", *own, *store, "--seed", 1) == 2
    options = sets(f"heal.gold={tmp_path / 'gold'}", "final_evaluation=false", "export=false")
    assert run_cli(*own, *options, "--out", tmp_path / "run") == 0
    weights = "adapters/heal/adapter_model.safetensors"
    assert (tmp_path / "run" / weights).read_bytes() == (healed / weights).read_bytes()
    assert not list(tmp_path.glob("run/[gp]*"))
    check = ["check", *HEAL, "--model", healed / "pruned_model", *options, "--teacher"]
    assert run_cli(*check, healed / "final_merged") == 2
    assert "written for another teacher" in capsys.readouterr().err
    assert run_cli(*check, healed / "base_model", *sets("game.instruction=Guess.")) == 2
    assert "written for another game" in capsys.readouterr().err
    assert run_cli(*check, healed / "base_model", *sets("game.check=number")) == 0


def test_full_training_moves_every_weight_and_resumes(tmp_path):
    options = [
        *HEAL,
        *sets("full_training=true", "heal.learning_rate=2e-4", "export_precision=fp32"),
    ]
    assert run_cli(*options, "--out", tmp_path / "whole") == 0
    assert outcome(cut_and_resumed(tmp_path / "cut", *options)) == outcome(tmp_path / "whole")
    assert read_json(tmp_path / "whole/summary.json")["final"]["reverse_kl"]["fall"]["lo"] > 0
    before, after = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "whole" / name, dtype=torch.float32)
        for name in ("pruned_model", "final_merged")
    )
    assert not any(map(torch.equal, before.parameters(), after.parameters()))


@pytest.mark.parametrize("teacher", ["adapters/phase3", "final_merged"])
def test_a_policy_moves_into_another_model(smoke_run, tmp_path, monkeypatch, teacher):
    is_adapter, loaded, load = teacher.startswith("adapters"), [], cpu.load_with_lora
    monkeypatch.setattr(cpu, "load_with_lora", lambda each: loaded.append(each) or load(each))
    options = ["--model", smoke_run / "base_model", "--teacher", smoke_run / teacher]
    options += [*sets("export=false"), "--steps", 40 if is_adapter else 1]
    assert run_cli("distill_policy", "--profile", "smoke", *options, "--out", tmp_path) == 0
    assert len(loaded) == (1 if is_adapter else 2)
    final = read_json(tmp_path / "summary.json")["final"]
    taught = read_json(smoke_run / "summary.json")["final"]["score"]["mean"]
    assert final["score"]["mean"] - final["vs"]["teacher"]["mean"] == pytest.approx(
        taught, abs=0.03
    )
    assert not is_adapter or final["reverse_kl"]["share"]["lo"] > 0.2


def test_another_vocabulary_is_refused_before_any_weights_load(
    healed, tiny_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.delattr(cpu, "load_with_lora")
    teacher = shutil.copytree(tiny_model, tmp_path / "teacher")
    assert run_cli(*HEAL, "--teacher", teacher, "--out", tmp_path / "run") == 2
    assert "has another vocabulary" in capsys.readouterr().err


def test_a_run_that_never_began_is_pruned_again(tmp_path):
    assert run_cli(*HEAL, *sets("heal.gold=nowhere"), "--out", tmp_path) == 2
    mended = sets("heal.gold_weight=0", "prune_channels=0.5", "final_evaluation=false")
    assert run_cli(*HEAL, *mended, "--steps", 1, "--resume", "--out", tmp_path) == 0
    assert read_json(tmp_path / "final_merged/config.json")["intermediate_size"] == 128


def test_a_student_that_is_its_teacher_stops(healed, tmp_path, capsys):
    same = ["--model", healed / "base_model", "--teacher", healed / "base_model"]
    assert run_cli(*HEAL, *same, "--out", tmp_path) == 3
    assert "already equals its teacher" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["distill_policy"], "needs a teacher"),
        (["distill_policy", "--teacher", "./nowhere"], "no teacher at"),
        (["distill_heal", "--teacher", "a/b", *sets("prune_layers=1")], "Pruning needs"),
        (["distill_heal", *sets("prune_layers=2")], "has 2 layers"),
        (["distill_heal", *sets("heal.gold=nowhere")], "holds no gold"),
        (["v2_phase_all", *sets("full_training=true")], "distillation only"),
        (["v2_phase_all", "--teacher", "a/b"], "no Distill stage"),
    ],
)
def test_bad_input_names_its_cause(arguments, message, tmp_path, capsys):
    assert run_cli(*arguments, "--profile", "smoke", "--out", tmp_path) == 2
    assert message in capsys.readouterr().err
