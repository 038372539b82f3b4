"""What runs of the GPU backend without a GPU. Unsloth patches its process, so it gets its own."""

import json
import re
import shutil
from itertools import groupby

import pytest

from helpers import ROOT, export_gaps, read_json, read_lines, run_cli, run_python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("unsloth")


@pytest.fixture(scope="module")
def seen(tiny_model, folder):
    output = run_python(ROOT / "tests/unsloth_trainer_on_cpu.py", tiny_model, cwd=folder)
    return json.loads(output.splitlines()[-1])


def test_the_smoke_recipe_trains_through_the_generated_trainers(seen, folder):
    assert seen["bases"] == ["UnslothSFTTrainer", "UnslothGRPOTrainer"]
    assert seen["status"] == 0
    assert read_json(folder / "run/summary.json")["final"]["valid_rate"] > 0.9
    steps = [each for each in read_lines(folder / "run/metrics.jsonl") if each["stage"] != "sft"]
    assert len(steps) == 12
    assert all(step["scalars"]["grad_norm"] > 0.01 for step in steps)
    assert all(step["scalars"]["train/mismatch/k3_kl"] < 1e-8 for step in steps)
    assert sum("train/kl" in step["scalars"] for step in steps) == 4
    assert sum("validation/score" in step["scalars"] for step in steps) == 6


def test_the_generated_trainer_resumes_exactly(seen):
    assert seen["resumed"] == [143, 0, True]


def test_gradients_equal_the_plain_ones_on_ragged_rows(seen):
    assert len(seen["gradient_errors"]) == 24
    assert {case: error for case, error in seen["gradient_errors"].items() if error > 1e-3} == {}


def test_distillation_goes_through_the_generated_trainer_with_fresh_weights(seen, folder):
    found = seen["distillation"]
    assert (found["base"], found["statuses"]) == ("UnslothSFTTrainer", [0, 0])
    assert max(found["errors"]) < 1e-3
    assert re.fullmatch("s(b|s|wgs)+", "".join(event[0] for event, _ in groupby(found["events"])))
    assert "bad request" not in found["events"] and found["events"].count("generate") > 12
    for name in ("healed", "full"):
        assert read_json(folder / name / "summary.json")["final"]["reverse_kl"]["fall"]["lo"] > 0
    assert "cannot train in full beside vLLM" in (folder / "full/training.log").read_text()


def test_each_seat_has_its_own_adapter_in_requests_and_per_turn_gradients(seen):
    assert len(seen["seats"]) == 7 and max(seen["seats"].values()) < 1e-3, seen["seats"]


def test_the_preflight_and_each_stage_try_prefix_sharing_and_find_its_gradient_right(seen, folder):
    log = (folder / "run/training.log").read_text()
    assert len(re.findall("Prefix sharing is o[nf]+: its gradient is 0.0% from", log)) == 2 + 4


def test_a_model_without_the_hook_falls_back_and_says_so(seen):
    [said] = seen["trial_without_the_hook"]["said"]
    assert "Prefix sharing is off: it failed" in said and "no hook" in said
    assert seen["trial_without_the_hook"]["error"] < 1e-3


def test_identical_and_idle_rows_cost_nothing_and_a_tree_has_its_prompt_once(seen):
    assert seen["tokens_for_a_group"] == {"rows": [2 * (20 + 5)], "trees": [20 + 2 * 4]}


def test_a_step_with_no_rows_has_a_zero_gradient_even_with_a_kl_term(seen):
    assert seen["gradient_with_no_rows"] == 0


def test_both_sides_of_the_benchmark_take_their_steps(seen):
    assert seen["benchmark"] == [[5, 32], [5, 32]]


def test_every_request_carries_token_ids_and_the_live_adapter(seen):
    assert "bad request" not in seen["events"]
    assert seen["events"].count("generate") >= 12 + 7 + 3  # rollouts, validations, final players


def test_the_engine_is_awake_only_to_sample(seen):
    letters = "".join(event[0] for event, _ in groupby(seen["events"]))
    assert re.fullmatch("s(b|s|wgs)+", letters)
    assert seen["events"].count("wake") - (12 + 7 + 3) in (3, 4, 5)  # the preflight's


def test_without_vllm_the_model_samples_and_says_so(seen):
    fallback = seen["fallback"]
    assert "vLLM did not start: no kernel for this card" in fallback["description"]
    assert fallback["answers"] == fallback["expected"]
    assert len(fallback["answers"][0]) <= 5
    assert fallback["logprob_gap"] < 1e-3


def test_unsloths_own_loader_and_merge_keep_the_adapter(smoke_run, tmp_path):
    trained = smoke_run / "adapters/phase3"
    run_python(ROOT / "tests/unsloth_loader_on_cpu.py", trained, cwd=tmp_path)
    for adapter in (trained, tmp_path / "adapter"):
        merged_gap, base_gap = export_gaps(smoke_run, adapter, tmp_path / "merged")
        assert merged_gap < 0.01 < 1 < base_gap
    assert read_json(tmp_path / "merged/config.json")["dtype"] != "float32"


def test_unsloths_fp32_merge_is_verified_in_another_process(smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    config = read_json(run / "config.json")
    config["settings"]["backend"] = "gpu"
    (run / "config.json").write_text(json.dumps(config))
    script = (
        "import os; os.environ['UNSLOTH_DISABLE_STATISTICS'] = '1'; import unsloth, playtune\n"
        "import contextlib; from playtune.backends import gpu_samplers, unsloth_import\n"
        "gpu_samplers.ModelSampler.awake = lambda _: contextlib.nullcontext()\n"  # it needs Triton
        "unsloth_import.import_unsloth = lambda *_: None\n"  # it refuses Unsloth's CPU fallback
        "playtune.main(arguments=['export', 'run', '--precision', 'fp32'])"
    )
    run_python("-c", script, cwd=tmp_path)
    found = read_json(run / "summary.json")["export"]["distances"]
    assert found["merged"] < 1e-4 < found["start"] < 0.5 < found["base"]


def test_a_gpu_profile_without_vllm_is_an_error_and_never_a_cpu_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == "vllm" else name)
    assert run_cli("v2_phase_all", "--profile", "l40s", "--out", tmp_path) == 2
    assert "needs vllm" in capsys.readouterr().err


def test_unsloth_is_imported_with_one_card_and_no_cpu_fallback(tmp_path, monkeypatch, capsys):
    (tmp_path / "unsloth.py").write_text(
        "import os\n"
        "names = 'CUDA_VISIBLE_DEVICES', 'UNSLOTH_DISABLE_CPU_FALLBACK', 'UNSLOTH_VLLM_STANDBY'\n"
        "raise RuntimeError([os.environ[name] for name in names])"
    )
    (tmp_path / "vllm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("os.environ", {"CUDA_VISIBLE_DEVICES": "3,1"})
    assert run_cli("v2_phase_all", "--profile", "a100", "--out", tmp_path / "run") == 2
    assert "Unsloth cannot start on this machine: ['3', '1', '1']" in capsys.readouterr().err
