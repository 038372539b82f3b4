"""Sixteen ways in which GRPO runs fail, each put into a whole run; and healthy runs beside them."""

import json
import math
import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import read_json, read_lines, run_cli, sets
from playtune.checks import watchdog
from playtune.models.backends import cpu
from playtune.models.backends.cpu import CpuBackend
from playtune.models.chat import Chat
from playtune.training import grpo
from playtune.training.grpo import GameGRPOTrainer
from robustness import outcome

QUICK = sets("export=false", "final_evaluation=false", "validation_games=0")


@dataclass
class Ended:
    status: int
    shown: str
    path: Path

    @property
    def steps(self):
        metrics = self.path / "metrics.jsonl"
        return len(read_lines(metrics)) if metrics.exists() else 0

    @property
    def warnings(self):
        summary = read_json(self.path / "summary.json")
        return {each["check"]: each["message"] for each in summary["warnings"]}

    def stopped(self, pattern, check=None, steps=0):
        summary = read_json(self.path / "summary.json")
        assert (self.status, summary["status"], self.steps) == (3, "stopped", steps), self.shown
        assert re.search(pattern, summary["reason"], re.S), summary["reason"]
        assert f"Stopped: {summary['reason']}" in self.shown
        assert not check or f"--set checks.{check}=warn" in self.shown

    def warned(self, check, pattern):
        assert self.status == 0, self.shown
        assert re.search(pattern, self.warnings[check], re.S), self.warnings
        assert f"Warning ({check})" in self.shown


@pytest.fixture
def cold(toy, tmp_path, capsys):
    def run(*options):
        out = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        capsys.readouterr()
        status = toy("--out", out, *options)
        return Ended(status, "".join(capsys.readouterr()), out)

    return run


@pytest.fixture
def warm(cold, warm_start):
    """RL alone, from a model that is right a third of the time."""
    start = ["--adapter", warm_start / "adapters/sft", "--skip-sft", "--steps", 6, *QUICK]
    return lambda *options: cold(*start, *options)


@pytest.fixture
def model(warm_start, tmp_path):
    return Path(shutil.copytree(warm_start / "base_model", tmp_path / "model"))


def reward(code, name="mine"):
    lines = code if "def " in code else f"def reward(episode):\n    return {code}"
    Path(f"{name}.py").write_text(f"import random\n{lines}\n")
    return f"{name}.py"


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def at_step(monkeypatch, step, act):
    """Within that step of the stage `rl`, and not in the preflight's trial."""
    chunk_losses = GameGRPOTrainer.chunk_losses

    def tampered(self, number):
        for loss in chunk_losses(self, number):
            yield act(self, loss) if self._stage.steps > 1 and number + 1 >= step else loss

    monkeypatch.setattr(GameGRPOTrainer, "chunk_losses", tampered)


def test_01_empty_answers(cold, model):
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 50
    weights["lm_head.weight"][read_json(model / "config.json")["eos_token_id"], 0] = 50
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    cold("--model", model, "--skip-sft").stopped("32 of 32 answers are empty", "empty_answers")


def test_02_truncation(warm):
    ended = warm(*sets("max_answer_tokens=1"))
    ended.stopped("512 of 512 answers hit the cap.*Raise max_answer_tokens", "truncation")
    assert "One answer: " in ended.shown and list(ended.path.glob("checkpoints/*-step0"))


def test_02_some_truncation_is_a_warning(cold):
    answers = ["blue", "green", "green green green green green green"]
    Path("mine.jsonl").write_text(
        "\n".join(
            json.dumps({"prompt": q, "completion": a}) for q in ("sky", "grass") for a in answers
        )
    )
    ended = cold("--traces", "mine.jsonl", "--steps", 4, *QUICK, *sets("max_answer_tokens=3"))
    ended.warned("truncation", r"\d+% of answers hit the cap")
    ended.warned("rejected_traces", "2 of 6 traces.*mine.jsonl, line [36]")


@pytest.mark.parametrize("value", ["-0.5", "0.7"])
def test_03_a_flat_reward_even_in_a_run_of_few_groups(warm, value):
    ended = warm("--rewards", reward(value))
    ended.stopped(f"64 groups in a row.*all earn the same \\(.?{value}00.*mine", "flat_reward")


ADDITIONS = {
    "ranking": [],
    "overlong": ["rl.overlong_tokens=3"],
    "invalid": ["rl.invalid_penalty=1"],
    "entropy": ["rl.entropy_weight=0.5"],
    "kl": ["rl.kl_weight=0.5", "rl.kl_reference=base"],
    "critic": ["rl.critic=true"],
    "seat": ["rl.estimator=seat"],
}
ADDITIONS["all"] = [each for own in list(ADDITIONS.values())[:5] for each in own]
# At this temperature some answers are valid, some are junk, and some run to the cap.
RAGGED = ["rl.temperature=3", "max_answer_tokens=3"]


@pytest.mark.parametrize("added", ADDITIONS)
def test_03_nothing_that_is_added_to_a_constant_reward_keeps_the_run_alive(warm, added):
    ended = warm("--rewards", reward("1.0"), *sets(*RAGGED, *ADDITIONS[added]))
    message = r"64 groups in a row.*all earn the same \(\+1.000.* Check these rewards: mine\."
    ended.stopped(message, "flat_reward")
    assert "rewards differ in 0%" in ended.shown


@pytest.mark.parametrize("added", ["ranking", "overlong", "invalid", "entropy"])
def test_03_each_of_those_gives_a_gradient_that_could_pass_for_learning(warm, added):
    alone = [] if added == "ranking" else ["rl.mask_truncated=false"]
    options = sets(*RAGGED, *ADDITIONS[added], *alone, "rl.dead_group_limit=0")
    ended = warm("--rewards", reward("1.0"), "--steps", 2, *options)
    assert all(each["scalars"]["grad_norm"] for each in read_lines(ended.path / "metrics.jsonl"))


@pytest.mark.parametrize("added", ["all", "critic"])
@pytest.mark.parametrize(("constant", "status"), [(0, 3), (1, 0)], ids=["falls", "saturates"])
def test_03_nor_does_it_once_a_reward_has_become_constant(
    warm, monkeypatch, added, constant, status
):
    at_step(monkeypatch, 2, lambda _, loss: Path("flat").touch() or loss)
    code = reward(f"{constant} if __import__('os').path.exists('flat') else episode.score")
    options = sets(*RAGGED, *ADDITIONS[added], "rl.learning_rate=1e-6", "rl.groups=8")
    ended = warm("--rewards", code, "--steps", 60, *options)
    assert ended.status == status and ended.steps < 30
    assert "groups in a row gave nothing to learn from" in ended.shown


def test_03_a_constant_reward_stops_a_later_stage_although_no_score_differs(warm):
    edit("colours.py", "['score.py'])]", "['score.py']), GRPO(name='later', rewards=['mine.py'])]")
    edit("game.py", "score=float(right)", "score=0.0")
    reward("len(episode.text)", "score")
    reward("0.0")
    warm().stopped("Different answers all earn the same.*from mine", "flat_reward", steps=6)


def test_03_a_constant_reward_stops_the_main_job(smoke_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    start = ["--adapter", smoke_run / "adapters/sft", "--skip-sft", "--rewards", reward("1.0")]
    status = run_cli("v2_phase_all", "--profile", "smoke", "--steps", 60, *start, "--out", "run")
    Ended(status, "".join(capsys.readouterr()), Path("run")).stopped("all earn the same")


def test_03_no_answer_parses(cold):
    ended = cold("--skip-sft", *sets("rl.mask_truncated=false", "max_answer_tokens=4"))
    ended.stopped("No answer was valid.*warm start", "flat_reward")


def test_03_no_answer_parses_while_another_reward_varies(cold):
    options = sets("rl.mask_truncated=false", "max_answer_tokens=4")
    ended = cold(
        "--skip-sft", "--steps", 16, "--rewards", reward("len(episode.text)"), *QUICK, *options
    )
    ended.warned("flat_reward", "None of 512 answers so far was valid")


def test_03_a_reward_that_saturates_is_no_stop(warm, monkeypatch):
    at_step(monkeypatch, 2, lambda _, loss: Path("full").touch() or loss)
    code = reward("0.1 * (episode.score or __import__('os').path.exists('full'))")
    ended = warm("--rewards", code, "--steps", 20, *sets("rl.learning_rate=1e-6", "rl.groups=8"))
    ended.warned("flat_reward", "all earn the same")


def test_03_one_flat_component(warm):
    ended = warm("--rewards", f"+{reward('0.7')},+{reward('episode.valid', 'saturated')}")
    ended.warned("flat_component", "^mine gave one value")


def test_03_a_reward_that_dies_later_stops_the_run(warm, monkeypatch):
    at_step(monkeypatch, 2, lambda _, loss: Path("dead").touch() or loss)
    code = reward("0 if __import__('os').path.exists('dead') else episode.score")
    ended = warm("--rewards", code, "--steps", 40, *sets("rl.learning_rate=1e-6"))
    ended.stopped("Answers with different scores all earn the same", "flat_reward", steps=17)
    assert list(ended.path.glob("checkpoints/*-step17"))


def test_03_a_solved_task_is_not_a_dead_one(cold, warm):
    solving = warm("--steps", 70, *sets("rl.temperature=0.7"))
    assert (solving.status, solving.warnings) == (0, {})
    assert re.search(rf"ends after {solving.steps} of 70 steps.*had the best score", solving.shown)
    start = ["--adapter", solving.path / "adapters/rl", "--skip-sft", *QUICK]
    solved = cold(*start, *sets("rl.temperature=0.3"))
    solved.warned("flat_reward", "already solved: all 512 trial answers.*rl is skipped")
    assert solved.steps == 0


def test_04_identical_samples(warm):
    warm(*sets("rl.temperature=0.01")).stopped(
        "effectively greedy.*temperature", "identical_samples"
    )


def test_04_noisy_rewards_do_not_hide_identical_samples(warm):
    ended = warm("--rewards", reward("random.random()"), *sets("rl.temperature=0.01"))
    ended.stopped("effectively greedy", "identical_samples")


def test_04_a_later_collapse_is_a_warning(warm):
    options = sets("rl.learning_rate=2e-3", "rl.temperature=0.7")
    ended = warm("--rewards", reward("episode.text == 'blue'"), "--steps", 70, *options)
    ended.warned("identical_samples", "settled on its moves")


@pytest.mark.parametrize(
    ("code", "pattern"),
    [
        ("episode.score if episode.text else float('nan')", "mine.py returned nan.*answer was: ''"),
        ("-float('inf')", "returned -inf"),
        ("def reward(completions):\n    return [0]", "must return 24 values"),
        ("def reward(completions):\n    return [c.strip() for c in completions]", "line 3: Attr"),
    ],
)
def test_05_a_broken_reward_is_found_before_the_weights_load(warm, monkeypatch, code, pattern):
    monkeypatch.delattr(cpu, "load_with_lora")
    warm("--rewards", reward(code)).stopped(pattern, "probes")


def test_05_a_reward_that_raises_at_step_3_leaves_a_checkpoint(warm, monkeypatch):
    at_step(monkeypatch, 2, lambda _, loss: Path("broken").touch() or loss)
    ended = warm(
        "--rewards", reward("episode.score / (not __import__('os').path.exists('broken'))")
    )
    ended.stopped("mine.py, line 3: ZeroDivisionError.*The answer was: '", steps=2)
    assert re.search(r"last checkpoint is \S+-step2\. To continue.*--resume", ended.shown)


def test_06_reward_hacking_shows_on_trial_answers(warm):
    ended = warm("--rewards", reward("-len(episode.text)"))
    ended.warned("reward_hacking", "An empty answer earns as much as the teacher's")


def test_06_a_reward_that_climbs_while_the_score_falls(warm):
    ended = warm("--rewards", reward("2 * episode.valid - episode.score"))
    ended.warned("reward_hacking", "better-playing answers in only [01] of")


def test_06_random_rewards_do_not_pass_for_healthy(warm):
    code = reward("random.random() + episode.valid")
    ended = warm("--rewards", code, "--steps", 30, *sets("rl.learning_rate=1e-6"))
    ended.warned("reward_hacking", "better-playing answers in only")


def test_07_impossible_sizes_are_refused_before_the_weights_load(warm, monkeypatch):
    monkeypatch.delattr(cpu, "load_with_lora")
    ended = warm(*sets("context=41"))
    assert ended.status == 2
    assert re.search(r"match \d+ needs \d+ \+ 40 tokens.*context is 41. Pass --set", ended.shown)
    ended = warm(*sets("rl.group_size=1"))
    assert ended.status == 2 and "rl.group_size cannot be 1" in ended.shown


def test_08_prompts_without_the_chat_template_are_named_before_any_update(cold, monkeypatch):
    bare = lambda self, messages: self.encode(messages[-1]["content"])  # noqa: E731
    monkeypatch.setattr(Chat, "prompt_ids", bare)
    cold().stopped("Sampling prompts lack the chat template: from token 0", "template")


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("{% if add_generation_prompt %}", "{% if false %}", "does not open an answer"),
        ("<|im_end|>", "<|endoftext|>", r"ends an answer with '<\|endoftext\|>', but sampling"),
        ("{{ message.content }}", "{{ message.text }}", "leaves out the user's message"),
        ("{% for", "{{ bos_token }}{% for", "start with '<.im_start.>' twice"),
    ],
)
def test_08_a_faulty_template(cold, model, old, new, pattern):
    edit(model / "chat_template.jinja", old, new)
    edit(model / "tokenizer_config.json", '"eos_token"', '"bos_token": "<|im_start|>", "eos_token"')
    cold("--model", model).stopped(pattern, "template")


def test_08_a_template_that_only_joins_the_messages(cold, model):
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    )
    cold("--model", model).stopped(
        "does not open an answer: a prompt ends with 'QUESTION", "template"
    )


def test_09_unusable_traces_are_refused_before_the_weights_load(cold, monkeypatch):
    monkeypatch.delattr(cpu, "load_with_lora")
    traces = [{"prompt": "sky" * count, "completion": "blue"} for count in (1, 1, 500)]
    Path("mine.jsonl").write_text("\n".join(map(json.dumps, traces)))
    ended = cold("--traces", "mine.jsonl", *sets("context=128"))
    assert ended.status == 2
    assert re.search(r"mine.jsonl, line 3 has \d+ tokens, and context is 128", ended.shown)


def test_10_a_frozen_adapter(warm, monkeypatch):
    load = cpu.load_with_lora
    monkeypatch.setattr(cpu, "load_with_lora", lambda each: load(each).requires_grad_(False))
    warm().stopped("The adapter is frozen")


def test_10_no_gradient_despite_advantages(warm, monkeypatch):
    at_step(monkeypatch, 2, lambda _, loss: 0 * loss)
    warm().stopped("3 steps up to step 4 did not train the adapter", "no_update", steps=4)
    loss = grpo.policy_loss
    monkeypatch.setattr(grpo, "policy_loss", lambda *arguments: 0 * loss(*arguments))
    warm().stopped("A trial step did not train the adapter", "no_update")


def test_11_divergence(warm):
    ended = warm("--steps", 40, *sets("rl.learning_rate=10", "max_answer_tokens=4"))
    assert re.search("adapter jumped by .* at step 2. Lower", ended.warnings["divergence"])
    ended.stopped("nothing to learn from.*Lower the learning rate", steps=ended.steps)
    assert ended.steps < 25


def test_11_a_gradient_that_is_not_finite_is_never_applied(warm, monkeypatch):
    at_step(monkeypatch, 3, lambda _, loss: math.nan * loss)
    stopped = warm()
    stopped.stopped("not finite at step 3, and was not applied", "non_finite", steps=2)
    relaxed = warm(*sets("checks.non_finite=warn"))
    relaxed.warned("non_finite", "at step 3")
    kept = max(stopped.path.glob("checkpoints/*-step2/*.safetensors"))
    assert kept.read_bytes() == (relaxed.path / "adapters/rl" / kept.name).read_bytes()


def test_11_weights_that_are_not_finite_are_never_stored(warm):
    ended = warm(*sets("rl.learning_rate=1e39", "checkpoint_every=1"))
    ended.stopped("weights are not finite after step 2", steps=1)
    for file in ended.path.glob("checkpoints/*/*.safetensors"):
        assert all(each.isfinite().all() for each in load_file(file).values())


@pytest.mark.parametrize("stale", ["base", "first"])
def test_12_a_sampler_that_ignores_the_adapter(warm, monkeypatch, stale):
    sampling, copies = CpuBackend.sampling, []

    @contextmanager
    def frozen(self):
        copies.append(self.base_weights if stale == "base" else self.snapshot())
        with self.using(copies[0]), sampling(self):
            yield

    monkeypatch.setattr(CpuBackend, "sampling", frozen)
    fault = "is ignoring adapter updates" if stale == "first" else "is (ignoring|another policy)"
    warm().stopped(f"The sampler {fault}", "sampler")


def test_12_a_sampler_that_drifts_later_is_a_warning(warm, monkeypatch):
    sample = CpuBackend.sample

    def drifted(self, *arguments):
        answers = sample(self, *arguments)
        gap = 2 * Path("drifted").exists()
        return [each._replace(logprobs=tuple(v - gap for v in each.logprobs)) for each in answers]

    monkeypatch.setattr(CpuBackend, "sample", drifted)
    at_step(monkeypatch, 2, lambda _, loss: Path("drifted").touch() or loss)
    warm().warned("sampler", "drifted from the policy at step 3")


def test_13_rounding_erases_a_weak_adapter_and_fp32_keeps_it(cold, capsys):
    weak = sets("sft.steps=2", "sft.learning_rate=1e-6", "export_precision=16bit")
    ended = cold("--steps", 0, *weak)
    ended.stopped("Rounding to 16 bits erased the training.*--precision fp32", "export", steps=2)
    assert not (ended.path / "final_merged").exists() and (ended.path / "adapters/sft").exists()
    assert read_json(ended.path / "summary.json")["final"]["n"] == 32
    assert run_cli("export", ended.path, "--precision", "auto") == 0
    found = read_json(ended.path / "summary.json")["export"]["distances"]
    assert found["merged"] < 0.05 * found["base"]
    weights = load_file(ended.path / "final_merged/model.safetensors")
    assert {each.dtype for each in weights.values()} == {torch.float32}


def test_13_rounding_that_hides_only_the_rl_is_avoided_unless_16_bits_are_asked_for(warm):
    slight = ["--steps", 2, *sets("export=true", "rl.learning_rate=1e-6")]
    export = read_json((ended := warm(*slight)).path / "summary.json")["export"]
    assert (export["precision"], ended.warnings) == ("fp32", {})
    assert export["distances"]["merged"] < 0.1 * export["distances"]["start"]
    ended = warm(*slight, *sets("export_precision=16bit"))
    ended.warned("export", "training since the start moved them by")


@pytest.mark.parametrize(
    ("fault", "pattern"), [("base", "is not the trained one"), ("cut", "does not load")]
)
def test_13_a_wrong_export(warm, monkeypatch, fault, pattern):
    export = CpuBackend.export

    def wrong(self, folder, precision):
        with self.using(self.base_weights if fault == "base" else None):
            export(self, folder, precision)
        if fault == "cut":
            (folder / "model.safetensors").write_bytes(b"")

    monkeypatch.setattr(CpuBackend, "export", wrong)
    warm(*sets("export=true")).stopped(pattern, "export", steps=6)


def test_14_a_resume_with_a_changed_reward(warm, toy, monkeypatch, capsys):
    at_step(monkeypatch, 3, lambda _, loss: math.nan * loss)
    ended = warm()
    edit("score.py", "episode.score", "-episode.score")
    assert toy("--resume", "--out", ended.path) == 2
    assert re.search("score.py has changed. Undo the changes", capsys.readouterr().err)


def test_15_memory_runs_out_in_the_trial_step(warm, monkeypatch):
    monkeypatch.setattr(grpo, "policy_loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    warm().stopped("trial step at the longest lengths ran out of memory.*token_budget", "memory")


def test_15_memory_runs_out_at_step_3_and_the_run_goes_on_with_less(warm, toy):
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, 3, lambda *_: torch.empty(2**60, dtype=torch.uint8))
        ended = warm()
    ended.stopped("out of memory. Lower token_budget", steps=2)
    assert toy("--resume", "--out", ended.path, *sets("token_budget=64")) == 0
    assert ended.steps == 6


@pytest.mark.parametrize(
    ("levels", "warns"), [(range(0, 9000, 10), True), ([0] * 9 + [90] * 99, False)]
)
def test_15_a_leak_is_foreseen_but_one_jump_is_no_leak(warm, monkeypatch, levels, warns):
    levels = iter(levels)
    monkeypatch.setattr(watchdog, "memory_in_use", lambda _: next(levels) * 2**20)
    monkeypatch.setattr(watchdog, "memory_left", lambda _: 30 * 2**20)
    ended = warm("--steps", 30)
    assert ("10 MiB a step, and will run out near step 27" in ended.shown) == warns
    assert ("memory" in ended.warnings) == warns


def test_16_unchanged_weights_are_no_gain(warm):
    options = sets("final_evaluation=true", "final_games=8", "rl.learning_rate=1e-9")
    ended = warm(*options)
    assert (ended.status, read_json(ended.path / "summary.json")["verdict"]) == (0, "no_evidence")
    assert "It is not shown to beat start" in ended.shown


def test_a_full_disk_is_foreseen(cold, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    cold().stopped(r"needs about \d+ MiB of disk.*has 1 MiB free", "disk")


def test_a_task_with_5_percent_successes_raises_nothing(cold):
    options = sets("game.right_every=21", "sft.steps=60", "sft.batch_size=42", "rl.groups=1")
    ended = cold(
        "--steps", 230, *QUICK, *options, *sets("rl.group_size=4", "rl.learning_rate=1e-7")
    )
    assert (ended.status, ended.warnings) == (0, {})
    steps = [each["scalars"] for each in read_lines(ended.path / "metrics.jsonl")[60:]]
    assert 0.03 < sum(each["rollout/score/mean"] for each in steps) / 230 < 0.07
    assert "1" * 10 in "".join(str(int(each["rollout/flat_groups"])) for each in steps)


def test_a_relaxed_check_lets_the_run_go_on(warm):
    flat = ["--rewards", reward("0.7")]
    warm(*flat, *sets("checks.flat_reward=warn")).warned("flat_reward", "nothing to learn from")
    for relaxed in ("checks.all=off", "rl.dead_group_limit=0"):
        ended = warm(*flat, *sets(relaxed))
        assert (ended.status, ended.steps) == (0, 6) and "flat_reward" not in ended.warnings


def test_the_checks_do_not_change_the_result(cold):
    options = ["--rewards", reward("episode.score + 0.1 * random.random()"), "--steps", 8]
    options += sets("export_precision=fp32")  # or the export's check would choose it
    checked, unchecked = (
        outcome(cold(*options, *sets(each)).path) for each in ("seed=0", "checks.all=off")
    )
    assert checked["summary"].pop("export") != unchecked["summary"].pop("export")
    assert checked == unchecked


def test_check_runs_the_preflight_alone_and_leaves_nothing(toy, warm_start, tmp_path, capsys):
    before = set(tmp_path.iterdir())
    check = ["check", "colours.py", "--profile", "smoke", "--out", "a/b"]
    assert run_cli(*check) == 0
    shown = capsys.readouterr().out
    assert shown.count("  ok  ") == 7 and "Ready to run." in shown
    assert re.search(r"Peak memory [\d.]+ [MG]iB\.", shown)
    assert run_cli(*check, "--skip-sft", "--adapter", warm_start / "adapters/sft") == 0
    assert "First 4 groups: " in capsys.readouterr().out
    assert run_cli(*check, "--skip-sft") == 3
    assert run_cli(*check, "--out", "score.py/run") == run_cli(*check, "--out", ".") == 2
    assert set(tmp_path.iterdir()) - before <= {tmp_path / "__pycache__"}
