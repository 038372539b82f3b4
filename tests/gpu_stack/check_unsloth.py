"""Unsloth's real Qwen3, kernels and trainers, against Qwen3 and LoRA written out in fp32."""

import inspect
import os
import shutil
import sys

import numpy as np
import pytest

from helpers import (
    branching_rows,
    episode,
    prefixes,
    random_rows,
    rounding,
    run_python,
    tokens_run,
)
from playtune import GRPO
from playtune.models.samples import Sample
from playtune.utils.errors import ConfigError
from samplers import REQUESTS, ends_and_cuts_answers, follows_each_swap, shaken

CASES = ["sft", "plain", "cool", "kl", "kl_to_base", "importance"]
if os.environ["FAKE_CARD"] == "t4":  # in bf16, some token always lies within rounding of a clip
    CASES += ["clipped", "importance_clipped"]


def score_as(way, backend, monkeypatch, budget):
    from playtune.models.backends.gpu_trees import UnslothTreeScorer

    update = {"token_budget": budget, "prefix_sharing": False, "unsloth_loss": way == "unsloth"}
    backend.spec = backend.spec.model_copy(update=update)
    if way == "trees":
        monkeypatch.setattr(backend, "scorer", lambda _: UnslothTreeScorer(backend.model, budget))


def error_of(case, backend, folder, rows):
    import parity

    if case == "sft":
        return parity.sft_error(backend, folder, rows, seed=0)
    return parity.grpo_error(backend, folder, case, rows, seed=1)


def grpo_trainer(backend, folder, stage, episodes, rewards):
    from playtune.training.grpo import GameGRPOTrainer
    from playtune.training.rollout import Rollout

    rollout = Rollout(stage, episodes, {}, np.array(rewards))
    return GameGRPOTrainer(backend, stage, lambda _: rollout, folder)


def test_it_is_unsloths_own_model_and_trainer(backend):
    from playtune.training.grpo import GameGRPOTrainer

    attention = backend.model.get_decoder().layers[0].self_attn
    assert "unsloth/models/qwen3" in inspect.getsourcefile(inspect.unwrap(attention.forward))
    assert GameGRPOTrainer.__bases__[1].__name__ == "UnslothGRPOTrainer"
    wanted = {"t4": "float16", "a100": "bfloat16"}[os.environ["FAKE_CARD"]]
    assert f", {'4-bit' if backend.spec.load_in_4bit else wanted}," in backend.description
    assert hasattr(attention.q_proj.base_layer.weight, "quant_state") == backend.spec.load_in_4bit


@pytest.mark.parametrize("way", ["rows", "trees", "unsloth"])
@pytest.mark.parametrize("case", CASES)
def test_gradients_equal_the_plain_ones(backend, folder, monkeypatch, record_property, case, way):
    # So that checkpointing offloads even these few tokens.
    monkeypatch.setattr(sys.modules["unsloth_zoo.gradient_checkpointing"], "MINIMUM_SIZE", 0)
    score_as(way, backend, monkeypatch, 300 if way == "trees" else 80)  # several passes
    rows = branching_rows(1) if way == "trees" else random_rows(1, 11)
    error = error_of(case, backend, folder, rows)
    record_property(f"gradient_error_{way}", error)
    assert error < rounding(backend.model)


@pytest.mark.parametrize("way", ["rows", "trees", "unsloth"])
def test_legal_moves_have_the_plain_gradient(backend, folder, monkeypatch, record_property, way):
    import choosing

    score_as(way, backend, monkeypatch, 80)
    error = choosing.legal_moves_error(backend, folder, "playouts")
    record_property("gradient_error_legal_moves", error)
    assert error < 2 * rounding(backend.model)  # the weights of the moves are rounded too


def test_each_branch_of_a_tree_has_its_own_positions(backend, folder, monkeypatch):
    """Short and varied, since attention over a long stretch of three tokens hides their places."""
    score_as("trees", backend, monkeypatch, 300)
    rows = [Sample((5, 6, 7, 8), tuple(range(first, first + 4))) for first in range(10, 90, 4)]
    assert error_of("sft", backend, folder, rows) < rounding(backend.model)


@pytest.mark.parametrize("way", ["rows", "unsloth"])
def test_a_sampled_pad_token_keeps_its_loss(backend, folder, monkeypatch, way):
    score_as(way, backend, monkeypatch, 1024)
    pad = backend.chat.tokenizer.pad_token_id
    rows = [Sample(row.prompt, (pad, *row.answer)) for row in random_rows(1, 11)]
    assert error_of("kl", backend, folder, rows) < rounding(backend.model)


@pytest.mark.parametrize("case", ["mixed", "sampled", "dropping"])
def test_distillation_gradients_equal_the_plain_ones(
    backend, folder, monkeypatch, record_property, case
):
    import distilling
    from playtune.distillation.teachers import Teacher

    score_as("rows", backend, monkeypatch, 60)
    teacher = Teacher(backend, backend.base_weights)
    error = distilling.distill_error(backend, teacher, folder, case, random_rows(2))
    record_property("gradient_error_distillation", error)
    assert error < rounding(backend.model)


def test_distillation_on_trees_runs_each_distinct_token_once_for_each_model(
    backend, folder, monkeypatch, record_property
):
    import distilling
    import parity
    from playtune import Distill
    from playtune.distillation.teachers import Teacher
    from playtune.distillation.trainer import DistillTrainer

    reader, teacher = backend.reader, Teacher(backend, backend.base_weights)
    score_as("trees", backend, monkeypatch, 1024)
    rows = [Sample((8,) * 20, row.answer) for row in random_rows(2)]
    error = distilling.distill_error(backend, teacher, folder, "mixed", rows)
    record_property("gradient_error_distillation", error)
    assert error < rounding(backend.model) and reader.passed
    played = [episode(prompt_ids=row.prompt, answer_ids=row.answer) for row in rows]
    stage = Distill(steps=1, gold_weight=0)
    trainer = DistillTrainer(backend, stage, teacher, lambda _: played, None, folder)
    counts = tokens_run(backend.model)
    parity.step_of(trainer, 0)
    assert counts == 3 * [len(prefixes(row.inputs for row in rows))]  # anchor, teacher, student


@pytest.mark.parametrize(
    ("way", "tokens"), [("rows", 2 * 24), ("unsloth", 20 + 2 * 5), ("trees", 20 + 2 * 4)]
)
def test_identical_and_idle_rows_cost_nothing(backend, folder, monkeypatch, way, tokens):
    """Eight answers of five tokens to a prompt of twenty; they are two, four times each.

    Without vLLM, Unsloth's own loss shares a group's prompt too.
    """
    import parity

    score_as(way, backend, monkeypatch, 1024)
    played = [episode(prompt_ids=(5,) * 20, answer_ids=(6 + index % 2,) * 5) for index in range(16)]
    stage = GRPO(name="test", rewards=["none"])
    trainer = grpo_trainer(backend, folder, stage, played, [[0.0, 1] * 4, [1] * 8])
    parity.step_of(trainer, 0)  # Unsloth verifies its packing at first
    passes = tokens_run(backend.model)
    parity.step_of(trainer, 0)
    assert passes == [tokens]


def test_a_step_with_no_rows_has_a_zero_gradient_even_with_a_kl_term(backend, folder):
    import parity

    stage = GRPO(name="test", rewards=["none"], kl_weight=0.1)
    played = [episode(prompt_ids=(5, 6), answer_ids=(7, 8), truncated=True)] * 2
    assert not parity.step_of(grpo_trainer(backend, folder, stage, played, [[0.0, 1]]), 0)[0].any()


@pytest.mark.parametrize("count", [3, 1])  # one row takes other kernels
def test_sampling_follows_a_swapped_adapter(backend, record_property, count):
    record_property("sampler_gap", follows_each_swap(backend, REQUESTS[:count]))


def test_answers_end_at_a_stop_token_or_at_the_limit(backend):
    ends_and_cuts_answers(backend)


def test_trees_fall_back_and_say_so_where_unsloth_lacks_the_hook(backend, folder, monkeypatch):
    from playtune.models.backends import gpu_trees

    said = []
    monkeypatch.setattr(backend, "say", said.append)
    monkeypatch.delattr("unsloth.utils.prefix_grouper_kernel.get_block_mask")
    monkeypatch.setattr(
        gpu_trees, "_teach_unsloth_trees", gpu_trees._teach_unsloth_trees.__wrapped__
    )
    shared = [Sample((8,) * 12, row.answer) for row in random_rows(0)]
    assert error_of("sft", backend, folder, shared) < rounding(backend.model)
    assert "sharing is off" in said[0] and "not so in unsloth 2026" in said[0]


@pytest.mark.parametrize("change", ["no_function", "other_layout", "other_normaliser"])
def test_another_loss_in_unsloth_is_a_clear_error(backend, folder, monkeypatch, change):
    from playtune.training import unsloth_loss
    from playtune.training.grpo import GameGRPOTrainer

    score_as("unsloth", backend, monkeypatch, 1024)
    usual = GameGRPOTrainer.compute_loss
    names = inspect.unwrap(usual).__globals__
    if change == "no_function":
        monkeypatch.delitem(names, "UnslothEfficientGRPO")
    elif change == "other_layout":
        shifted = lambda rows: [slice(0, len(row.answer)) for row in rows]  # noqa: E731
        monkeypatch.setattr(unsloth_loss, "answer_columns", shifted)
    else:
        loss = names["grpo_compute_loss"]
        monkeypatch.setitem(
            names,
            "grpo_compute_loss",
            lambda *a, **k: loss(*a, **k | {"sample_weight": 2 * k["sample_weight"]}),
        )
    with pytest.raises(ConfigError, match=r"not so in unsloth\w* 2026.*requirements\.txt"):
        error_of("kl", backend, folder, random_rows(1, 11))


def test_a_model_that_may_cap_its_logits_takes_unsloths_loss(backend, monkeypatch):
    assert not backend.takes_unsloth_loss
    monkeypatch.setattr(backend.model.config, "model_type", "gemma2")
    assert backend.takes_unsloth_loss


def test_sixteen_bits_in_place_of_four_are_an_error(load, backend, monkeypatch):
    monkeypatch.setattr("unsloth.models.loader.ALLOW_BITSANDBYTES", False)
    with pytest.raises(ConfigError, match="16 bits in place of 4"):
        load(load_in_4bit=True)


@pytest.fixture
def cached(model_folder, tmp_path, monkeypatch):
    """The model as a hub's cache holds it. The tests run offline."""
    repository = tmp_path / "hub/models--someone--tiny"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    shutil.copytree(model_folder, repository / "blobs")
    for blob in (repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return snapshot


def test_the_export_holds_the_adapter_and_needs_no_network(load, cached, model_folder, tmp_path):
    backend = load(model="someone/tiny")
    backend.restore(shaken(backend, 1))
    backend.save_adapter(tmp_path / "adapter")
    for precision in ("16bit", "fp32"):
        backend.export(tmp_path / precision, precision)
    weights = "model.safetensors"
    assert (cached / weights).read_bytes() == (model_folder / weights).read_bytes()
    script = (
        "import sys, torch, peft, transformers as t; from helpers import plain_logprobs\n"
        "load = lambda name: t.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)\n"
        "score = lambda model: plain_logprobs(model, range(5, 25), range(30, 50)).detach()\n"
        "wanted = score(peft.PeftModel.from_pretrained(load(sys.argv[1]), 'adapter'))\n"
        "print(*(float((score(load(e)) - wanted).abs().mean()) for e in sys.argv[1:]))"
    )
    output = run_python("-c", script, model_folder, "16bit", "fp32", cwd=tmp_path)
    base, rounded, exact = map(float, output.split())
    assert exact < 1e-4 and rounded < 0.05 * base and base > 0.05


def test_weights_that_the_export_would_lack_are_an_error_at_once(backend, cached):
    from playtune.models.backends.gpu_loading import original_weights

    assert original_weights("someone/tiny") == cached
    (cached / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="hf download someone/tiny"):
        original_weights("someone/tiny")
    # A 4-bit run loads Unsloth's quantised copy, and merges into the original.
    with pytest.raises(ConfigError, match=r"(?i)hf download unsloth/Qwen3-4B-Instruct-2507\n"):
        original_weights("unsloth/qwen3-4b-instruct-2507-unsloth-bnb-4bit")
