import pickle
import signal
import tempfile
from pkgutil import resolve_name

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from helpers import prefixes, read_json, run_cli, terminate
from playtune.config.profiles import RANDOM_MODELS
from playtune.diagnostics.bench import processes, runner
from playtune.diagnostics.bench.results import Measurement, PeerSettings, compare, growth
from playtune.diagnostics.bench.workloads import WORDS, WORKLOADS, group_prompts, reply_ids
from playtune.models.chat import Chat
from playtune.models.random_qwen3 import build_random_model


@pytest.fixture(scope="module")
def wordy_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wordy")
    build_random_model(folder, [f"{WORDS} {WORDS}"])
    return folder


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares each call its imports, except those whose names a test adds to the list."""
    kept_apart, apart = [], processes.apart

    def call(settings, scratch, name, *more):
        if name in kept_apart:
            return apart(settings, scratch, name, *more)
        return resolve_name(name)(*pickle.loads(pickle.dumps(more)))

    monkeypatch.setattr(processes, "apart", call)
    monkeypatch.setattr("trl.trainer.utils._ChunkedLogProbFunction", None, raising=False)
    return kept_apart


def prompt_ids(model, name):
    chat = Chat(AutoTokenizer.from_pretrained(model))
    return [chat.prompt_ids(messages) for messages in group_prompts(WORKLOADS[name], chat)]


@pytest.mark.parametrize(
    ("name", "distinct", "length", "common"),
    [("portfolio", 4, 500, 400), ("matrix", 5, 150, None), ("unshared", 8, 64, None)],
)
def test_prompts_have_the_stated_shape(wordy_model, name, distinct, length, common):
    prompts = prompt_ids(wordy_model, name)
    assert (len(set(prompts)), set(map(len, prompts))) == (distinct, {length})
    start = (distinct * length - len(prefixes(prompts))) / (distinct - 1)
    assert start == common if common else start < 10


@pytest.mark.slow
def test_both_trainers_take_the_same_step_and_their_tokens_are_counted(
    wordy_model, tmp_path, capsys, in_this_process
):
    in_this_process.append(runner._STOCK)
    options = ["--model", wordy_model, "--rounds", 1, "--json", tmp_path / "bench.json"]
    assert run_cli("bench", "--workload", "unshared", *options) == 0
    [(name, result)] = read_json(tmp_path / "bench.json")["workloads"].items()
    own, stock = result["playtune"], result["stock"]
    assert own["tokens_generated"] == stock["tokens_generated"] == 16 * 64
    assert stock["tokens_computed"] == 16 * (127 + 128)  # once to sample and once to learn
    distinct = len(prefixes(prompt_ids(wordy_model, name))) + 16 * 63
    assert own["tokens_computed"] == pytest.approx(2 * distinct, rel=0.02)
    assert f"Speedup {result['speedup']:.2f}" in capsys.readouterr().out


def test_a_quick_conversation_is_read_once_by_us_and_at_each_turn_by_the_peer(
    wordy_model, tmp_path, in_this_process
):
    options = ["--model", wordy_model, "--quick", "--json", tmp_path / "bench.json"]
    assert run_cli("bench", "--workload", "conversation", *options) == 0
    result = read_json(tmp_path / "bench.json")["workloads"]["conversation"]
    own, stock = result["playtune"], result["stock"]
    assert own["tokens_generated"] == stock["tokens_generated"] == 4 * 5 * 8
    turn = 8 + len(reply_ids(Chat(AutoTokenizer.from_pretrained(wordy_model))))
    to_sample, to_learn = sum(500 + n * turn + 7 for n in range(5)), 500 + 4 * turn + 8
    assert stock["tokens_computed"] == 4 * (to_sample + to_learn)
    assert own["tokens_computed"] < stock["tokens_computed"] / 5


def test_scaling_runs_ten_times_the_rollouts(wordy_model, tmp_path, capsys, in_this_process):
    options = ["--model", wordy_model, "--rounds", 1, "--json", tmp_path / "bench.json"]
    assert run_cli("bench", "--scaling", "--workload", "matrix", *options) == 0
    result = read_json(tmp_path / "bench.json")["scaling"]["matrix"]
    assert [result[size]["tokens_generated"] for size in ("small", "large")] == [64, 640]
    assert f"take {result['time_ratio']:.2f} times as long" in capsys.readouterr().out


def measured(seconds, gib, rate=100):
    return Measurement(seconds, gib * 2**30, (gib - 1) * 2**30, 64, 60, 1000, 100, rate, "a card")


def test_the_figures_of_a_worked_example():
    own = [measured([1], 2), measured([2], 2, rate=200), measured([9], 5)]
    stock = [measured([10], 4), measured([30], 8), measured([18], 8)]
    result = compare(WORKLOADS["matrix"], own, stock, PeerSettings(4))
    assert (result["speedup"], result["memory_ratio"]) == (9, 0.25)
    assert result["speedup_by_round"] == [10, 15, 2]
    assert result["playtune"]["seconds"] == {"median": 2, "min": 1, "max": 9}
    assert result["playtune"]["matmul_share"] == 0.25
    grown = growth(own, stock)
    assert (grown["time_ratio"], grown["working_memory_ratio"]) == (9, 7)


def test_the_large_random_model_has_the_published_size_of_qwen3_4b():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**RANDOM_MODELS["random-qwen3-4b"]))
    assert model.num_parameters() == 4_022_468_096


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rounds", 0], "--rounds takes 1 to 100"),
        (["--json", "no/such/folder.json"], "cannot be written"),
        (["--json", f"{__file__}/inside.json"], "cannot be written"),
        (["--json", ""], "cannot be written"),
        (["--set", "token_buget=1"], "Did you mean token_budget"),
        (["--set", "grpo.groups=1"], "Unknown setting of the benchmark"),
        (["--set", "cpu_precision=fp8"], "cpu_precision cannot be 'fp8'"),
        (["--workload", "chess"], "invalid choice"),
        (["--model", "nobody/nothing"], "The model nobody/nothing cannot be loaded"),
    ],
)
def test_bad_options_are_refused_by_name(options, message, capsys):
    assert run_cli("bench", *options) == 2
    assert message in capsys.readouterr().err


def test_a_terminated_benchmark_leaves_no_files(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(processes, "apart", lambda *_: terminate())
    assert run_cli("bench", "--profile", "smoke", "--quick") == 128 + signal.SIGTERM
    assert not list(tmp_path.glob("playtune-bench-*"))
