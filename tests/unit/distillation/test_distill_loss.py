"""The terms of distillation, its chunked gradient, the gold store and pruning."""

import itertools
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from distilling import CASES, distill_error, shake, table
from helpers import branching_rows, episode, judged, settings_for
from playtune import Distill, Turn
from playtune.checks.findings import Findings
from playtune.checks.watchdog import StudentWatch
from playtune.config.settings import Checks
from playtune.distillation import tiles
from playtune.distillation.gold import GoldStore, write_store
from playtune.distillation.holdout import Distance, closeness
from playtune.distillation.losses import gold_kl, kl, sampled_kl, top_k
from playtune.distillation.pruning import write_pruned
from playtune.distillation.teachers import Teacher, load_student_and_teachers
from playtune.models.backends.cpu import CpuBackend
from playtune.models.samples import Sample
from playtune.utils.errors import ConfigError, TrainingStopped
from playtune.utils.repetition import is_looping
from toy_games import Colours

S, T = (
    torch.tensor(odds, dtype=torch.float64).log()
    for odds in ([0.5, 0.3, 0.15, 0.05], [0.6, 0.1, 0.2, 0.1])
)
SLOPES = [-0.171467, 0.281400, -0.067244, -0.042688]


def near(value):
    return pytest.approx(value, abs=1e-6)


def test_the_worked_example():
    uniform = torch.full([4], 0.25, dtype=torch.float64).log()
    reverse, anchor, gold = kl(S, T), kl(S, uniform), gold_kl(top_k(T, 2), S)
    assert [reverse, anchor, gold] == near([0.160613, 0.244174, 0.055006])
    assert gold_kl(top_k(T, 4), S) == near(0.126383)
    assert sampled_kl(S[1], T[1]) == near(1.098612)
    assert 0.5 * (reverse + 0.05 * anchor) + 0.5 * gold == near(0.113914)


@pytest.mark.parametrize(
    "loss", [lambda s: kl(s, T), lambda s: (S.exp() * sampled_kl(s, T)).sum()], ids=["full", "mean"]
)
def test_both_forms_have_the_worked_gradient_through_the_tiles(loss):
    logits = S[None].float().requires_grad_()
    tiles.tiled_loss(tiles.Predictions(logits, torch.eye(4)), lambda _, s: loss(s[0])).backward()
    assert logits.grad[0].tolist() == near(SLOPES)


def test_the_gold_loss_grows_with_k_up_to_the_forward_kl_even_for_sure_tokens():
    rng = torch.Generator().manual_seed(0)
    for sharpness in (1, 10, 100):
        student, teacher = (sharpness * torch.randn(2, 50, 12, generator=rng)).log_softmax(-1)
        losses = [gold_kl(top_k(teacher, k), student) for k in range(1, 13)]
        assert all((b > a - 1e-3).all() for a, b in itertools.pairwise([0, *losses]))
        exact = torch.nn.functional.kl_div(student, teacher, reduction="none", log_target=True)
        torch.testing.assert_close(losses[-1], exact.sum(-1), atol=1e-4, rtol=1e-4)


def backend_of(model, **changes):
    return CpuBackend(settings_for(model=str(model), token_budget=100).model_copy(update=changes))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("full", [False, True])
def test_a_chunked_step_equals_the_plain_one(tiny_model, tmp_path, monkeypatch, case, full):
    monkeypatch.setitem(tiles.LOGITS_AT_ONCE, "cpu", 5000)  # a few positions a tile
    student = backend_of(tiny_model, full_training=full)
    other = backend_of(tiny_model) if full else student
    shake(other, 0)
    teacher = Teacher(other, other.snapshot())
    other.restore(other.base_weights)
    assert distill_error(student, teacher, tmp_path, case, branching_rows(3)) < 1e-4


def test_no_logits_are_kept_for_the_backward_pass():
    states, head = torch.randn(300, 4).requires_grad_(), torch.randn(50_000, 4)
    sizes = []

    def loss(_, logprobs):
        sizes.append(len(logprobs))
        return logprobs[:, 0].sum()

    total = tiles.tiled_loss(tiles.Predictions(states, head), loss)
    saved = [each.shape for each in total.grad_fn.saved_tensors if each is not None]
    assert saved == [states.shape] and sum(sizes) == 300 and max(sizes) < 100


def test_the_gold_weight_decays_to_zero():
    stage = Distill(steps=10, gold_weight=0.8, gold_decay=2)
    assert [stage.gold_weight_at(step) for step in (0, 1, 5, 9)] == near([0.8, 0.64, 0, 0])


def test_the_store_resumes_to_the_same_bytes_and_holds_the_teachers_odds(tiny_model, tmp_path):
    teacher = Teacher(backend_of(tiny_model, lora_rank=0, max_answer_tokens=5))

    def write(name, matches, top_k=7):
        said = []
        stage = Distill(top_k=top_k)
        write_store(
            tmp_path / name,
            teacher,
            teacher.backend.chat,
            Colours(),
            stage,
            {},
            matches,
            said.append,
        )
        return len(said), [each.read_bytes() for each in sorted((tmp_path / name).iterdir())]

    write("cut", 64)
    (tmp_path / "cut/000001.partial").write_text("torn")
    assert write("cut", 128) == (1, write("whole", 128)[1])
    with pytest.raises(ConfigError, match="another top_k: 7"):
        write("cut", 192, top_k=8)

    store = GoldStore(tmp_path / "cut", teacher.backend.chat, context=99)
    first, second = (store.batch(128, 0, step) for step in (0, 1))
    assert first[0] != second[0] and sorted(r.ids for r in first[0]) == sorted(
        r.ids for r in second[0]
    )
    for row, top in list(zip(*first, strict=True))[:9]:
        expected = table(teacher.backend.model, row).detach()
        torch.testing.assert_close(top.logprobs, expected.topk(7).values, atol=1e-4, rtol=0)
        torch.testing.assert_close(top.logprobs, expected.gather(1, top.ids), atol=1e-4, rtol=0)
        assert (top.logprobs.exp().sum(1) + top.tail.exp()).tolist() == pytest.approx(
            [1] * len(row.answer), abs=1e-5
        )
    with pytest.raises(ConfigError, match="another vocabulary"):
        GoldStore(tmp_path / "cut", SimpleNamespace(vocabulary="", sample_prompt=""), context=99)
    (tmp_path / "cut/000001.safetensors").write_bytes(b"torn")
    with pytest.raises(ConfigError, match=r"000001\.safetensors is damaged"):
        GoldStore(tmp_path / "cut", teacher.backend.chat, context=99)


def test_each_model_reads_the_prompt_in_its_own_template(tiny_model, tmp_path):
    template = shutil.copytree(tiny_model, tmp_path / "other") / "chat_template.jinja"
    template.write_text("Be brief. " + template.read_text())
    flags = {"distill.teacher": str(template.parent), "model": str(tiny_model)}
    settings = settings_for(recipe="distill_heal", **flags)
    student, teachers = load_student_and_teachers(settings, tmp_path)
    teacher, messages = teachers["heal"], [{"role": "user", "content": "sky"}]
    ours, theirs = (each.chat.prompt_ids(messages) for each in (student, teacher.backend))
    found = teacher.read([Turn(messages, "", ours, (5, 6))]).of([0]).logprobs(slice(None))
    torch.testing.assert_close(found, table(teacher.backend.model, Sample(theirs, (5, 6))))
    write_store(tmp_path / "gold", teacher, student.chat, Colours(), Distill(), {}, 1, print)
    rows, _ = GoldStore(tmp_path / "gold", student.chat, 99).batch(64, 0, 0)
    assert ours != theirs and ours in {row.prompt for row in rows}


@pytest.mark.parametrize("change", [{"prune_channels": 0.5}, {"prune_layers": 1}])
def test_pruning_takes_what_is_idle_and_leaves_a_plain_model(tiny_model, tmp_path, change):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    first, second = model.model.layers
    first.mlp.down_proj.weight.data[:] = first.self_attn.o_proj.weight.data[:] = 0
    second.mlp.up_proj.weight.data[1::2] = 0
    model.save_pretrained(tmp_path / "idle")
    backend_of(tiny_model).chat.tokenizer.save_pretrained(tmp_path / "idle")
    settings = settings_for(model=str(tmp_path / "idle")).model_copy(update=change)
    before, after = write_pruned(settings, [(5, 6, 7, 8), (9, 10)], tmp_path / "pruned")
    pruned = AutoModelForCausalLM.from_pretrained(tmp_path / "pruned")
    assert after == pruned.num_parameters() < 0.8 * before
    ids = torch.tensor([[11, 12, 13]])
    torch.testing.assert_close(pruned(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_loops_and_dropped_answers_are_noticed(chat):
    prose = chat.encode("The quick brown fox jumps over the lazy dog, and then says the colour.")
    loop = prose[:9] + prose[9:14] * 9
    assert is_looping(loop) and not is_looping(prose) and not is_looping((5,) * 8)
    findings = Findings(Checks(), lambda _: None)
    watch, stage = StudentWatch(findings, {}), Distill(drop_truncated=True, gold_weight=0)
    watch.watch_answers(stage, 0, [episode(answer_ids=prose)] * 30 + [episode(answer_ids=loop)] * 2)
    assert findings.warnings == []
    watch.watch_answers(stage, 0, [episode(answer_ids=prose), episode(answer_ids=loop)] * 16)
    assert [each["check"] for each in findings.warnings] == ["looping"]
    with pytest.raises(TrainingStopped, match="32 of the last 32 answers hit the cap"):
        watch.watch_answers(stage, 0, [episode(answer_ids=prose, truncated=True)] * 32)


def test_the_interval_of_the_share_covers_the_truth():
    rng, covered = torch.Generator().manual_seed(0), 0
    for _ in range(400):
        hardness, first, second = (0.3 * torch.randn(3, 64, generator=rng)).exp()
        start, now = (
            Distance(list(enumerate(each.tolist())), 1)
            for each in (hardness * first, 0.6 * hardness * second)
        )
        share = closeness(start, now)["share"]
        covered += share["lo"] < 0.4 < share["hi"]
    assert 0.92 < covered / 400 < 0.98


def test_accuracy_that_moves_within_its_noise_is_no_evidence():
    """167 right of 256 become 160, as 25 answers go wrong and 18 come right."""
    start = [episode(float(seed < 167), seed=seed) for seed in range(256)]
    now = [episode(float(25 <= seed < 185), seed=seed) for seed in range(256)]
    final = judged(Colours(), now, start=start)
    assert final["score"]["mean"] == 0.625 and final["verdict"] == "no_evidence"
