import weakref
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import parity
from helpers import (
    branching_rows,
    gradient_of,
    plain_logprobs,
    prefixes,
    random_rows,
    relative_error,
    shake_adapter,
    shaken_backend,
    tokens_run,
)
from playtune.models.backends.cpu import ACTIVATION_BYTES
from playtune.models.prefix_tree import head
from playtune.models.prefix_tree.activations import Activations, no_memo
from playtune.models.prefix_tree.network import MODEL_TYPES
from playtune.models.prefix_tree.projections import FrozenWeight, Fused
from playtune.models.samples import Request, Sample
from playtune.utils.errors import ConfigError


@pytest.mark.parametrize("budget", [12, 1024])
@pytest.mark.parametrize("case", parity.CASES)
def test_a_grpo_step_equals_the_row_by_row_one(tiny_model, tmp_path, case, budget):
    backend = shaken_backend(tiny_model, token_budget=budget)
    for seed in range(2):
        assert parity.grpo_error(backend, tmp_path, case, random_rows(seed, 11), seed) < 1e-4


@pytest.mark.parametrize("seed", range(10))
def test_steps_on_random_deep_trees_equal_the_row_by_row_ones(tiny_model, tmp_path, seed):
    backend = shaken_backend(tiny_model, token_budget=[8, 60, 200, 4096][seed % 4])
    case = list(parity.CASES)[seed % len(parity.CASES)]
    assert parity.grpo_error(backend, tmp_path, case, branching_rows(seed), seed) < 1e-4
    assert parity.sft_error(backend, tmp_path, branching_rows(seed), seed) < 1e-4


def backpropagate(backend, rows):
    passes = backend.scorer(None).passes(rows, 1.0)
    return gradient_of(backend.model, (-torch.cat([*each.values()]).sum() for each in passes))


def sampled(backend, rows):
    """Answer each prompt, and answer again after that, as in a game's second turn."""
    with backend.sampling():
        first = backend.sample([Request(row.prompt, n) for n, row in enumerate(rows)], 1.0, 6)
        first = [Sample(row.prompt, ids) for row, (ids, _) in zip(rows, first, strict=True)]
        second = backend.sample([Request((*row.ids, 7, 7), 0) for row in first], 1.0, 3)
    return first + [Sample((*r.ids, 7, 7), ids) for r, (ids, _) in zip(first, second, strict=True)]


def reuse_error(backend, rows, between=lambda: None):
    """Return the error of a gradient that follows the sampler, and is partly on its answers."""
    with backend.one_step():
        rows = sampled(backend, rows[1:]) + rows[:2]
        between()
        ours = backpropagate(backend, rows)
    plain = (-plain_logprobs(backend.model, row.prompt, row.answer).sum() for row in rows)
    return relative_error(ours, gradient_of(backend.model, plain))


@pytest.mark.parametrize("seed", range(6))
def test_the_samplers_activations_give_the_plain_gradient_however_many_fit(
    tiny_model, monkeypatch, seed
):
    monkeypatch.setitem(ACTIVATION_BYTES, torch.float32, [2**20, 2**30][seed % 2])
    backend = shaken_backend(tiny_model, token_budget=[8, 60, 4096][seed % 3])
    assert reuse_error(backend, branching_rows(seed)) < 1e-4
    assert reuse_error(backend, branching_rows(seed + 9)) < 1e-4
    assert (
        reuse_error(backend, branching_rows(seed), lambda: shake_adapter(backend.model, 1)) < 1e-4
    )


def test_another_adapters_activations_are_not_kept(tiny_model):
    backend, rows = shaken_backend(tiny_model), branching_rows(0)
    with backend.one_step():
        with backend.using(backend.base_weights):
            rows = sampled(backend, rows)
        ours = backpropagate(backend, rows)
    assert torch.equal(ours, backpropagate(backend, rows))


def test_the_update_computes_again_only_the_end_of_the_last_layer(tiny_model, monkeypatch):
    backend, times, products = shaken_backend(tiny_model), FrozenWeight.times, Counter()

    def counted(weight, rows, plus=None):
        products[weight] += 1
        return times(weight, rows, plus)

    with backend.one_step():
        rows = sampled(backend, game_rows(2))
        monkeypatch.setattr(FrozenWeight, "times", counted)
        backpropagate(backend, rows)
    assert len(products) == 3
    backpropagate(backend, rows)
    assert len(products) == 4 * backend.model.config.num_hidden_layers


@pytest.mark.parametrize(("share", "is_kept"), [(1, True), (0.7, True), (0.6, False), (0.1, False)])
def test_a_step_that_far_outgrows_the_activations_frees_them(tiny_model, share, is_kept):
    backend, rows = shaken_backend(tiny_model), game_rows(3)
    counts = tokens_run(backend.model)
    sampled(backend, rows[1:])
    backend._kept = Activations(round(share * sum(counts)))
    for _ in range(2):  # The second step starts with an empty cache again.
        assert reuse_error(backend, rows) < 1e-4
        assert bool(backend._kept._tables) == is_kept
    assert reuse_error(backend, [Sample((5, 6), (7,))] * 2) < 1e-4
    assert backend._kept._tables


def game_rows(groups):
    """100 tokens of rules, 40 of each group's own, and four answers of 10."""
    return [
        Sample((5,) * 100 + (10 + group,) * 40, (200 + answer,) * 10)
        for group in range(groups)
        for answer in range(4)
    ]


@pytest.mark.parametrize("budget", [76, 200, 4096])
def test_scoring_runs_each_distinct_token_once_whatever_the_budget(tiny_model, budget):
    backend, rows = shaken_backend(tiny_model, token_budget=budget), game_rows(5)
    counts = tokens_run(backend.model)
    backpropagate(backend, rows + rows[:3])
    assert sum(counts) == len(prefixes(row.inputs for row in rows)) == 100 + 5 * (40 + 4 * 9)


def most_bytes_kept_for_backward(backend, rows):
    kept, most = weakref.WeakSet(), 0

    class Kept:
        def __init__(self, tensor):
            nonlocal most
            self.tensor = tensor.detach()
            kept.add(self)
            storages = [each.tensor.untyped_storage() for each in kept]
            most = max(most, sum({each.data_ptr(): each.nbytes() for each in storages}.values()))

    with torch.autograd.graph.saved_tensors_hooks(Kept, lambda each: each.tensor):
        backpropagate(backend, rows)
    return most


def test_ten_times_the_rows_keep_no_more_activations(tiny_model):
    backend = shaken_backend(tiny_model, token_budget=152)
    usual = most_bytes_kept_for_backward(backend, game_rows(4))
    assert most_bytes_kept_for_backward(backend, game_rows(40)) == usual
    unlimited = shaken_backend(tiny_model, token_budget=4096)
    assert most_bytes_kept_for_backward(unlimited, game_rows(40)) > 3 * usual


@pytest.mark.parametrize("temperature", [0.05, 1.0])
def test_the_head_in_tiles_equals_log_softmax(monkeypatch, temperature):
    monkeypatch.setitem(head.LOGITS_AT_ONCE, "cpu", 150)
    torch.manual_seed(0)
    weights, states = torch.randn(50, 8), torch.randn(11, 8, requires_grad=True)
    positions, targets, upstream = torch.randint(11, [40]), torch.randint(50, [40]), torch.randn(40)
    ours = head.token_logprobs(weights, states, positions, targets, temperature)
    expected = (states.double() @ weights.double().T / temperature).log_softmax(1)[
        positions, targets
    ]
    assert ours.tolist() == pytest.approx(expected.tolist(), rel=1e-5, abs=1e-5)
    [gradient], [plain] = (
        torch.autograd.grad((x * upstream).sum(), states) for x in (ours, expected)
    )
    assert relative_error(gradient, plain) < 1e-5


def test_a_16_bit_head_keeps_the_gradient_of_a_token_that_is_nearly_sure():
    weights = torch.tensor([[9.0, 1], [0, 2], [1, -1]], dtype=torch.bfloat16)
    states, first = torch.tensor([[1.0, 0]], requires_grad=True), torch.tensor([0])
    [ours] = torch.autograd.grad(head.token_logprobs(weights, states, first, first, 1.0), states)
    [expected] = torch.autograd.grad((states @ weights.float().T).log_softmax(1)[0, 0], states)
    assert relative_error(ours, expected) < 0.02


def model_of_type(kind, tiny_model, folder, **more):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    config = AutoConfig.for_model(
        kind,
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
        **more,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "activation"), [*((kind, "silu") for kind in MODEL_TYPES), ("llama", "gelu")]
)
def test_each_kind_of_model_samples_and_trains_as_its_own_code_does(
    tiny_model, tmp_path, kind, activation
):
    folder = model_of_type(kind, tiny_model, tmp_path / "model", hidden_act=activation)
    backend, rows = shaken_backend(folder, token_budget=60, max_answer_tokens=4), branching_rows(0)
    assert parity.sft_error(backend, tmp_path, rows, 0) < 1e-4
    with backend.sampling():
        answers = backend.sample([Request(row.prompt, 0) for row in rows], 1.0, 40)
    for row, (ids, logprobs) in zip(rows, answers, strict=True):
        expected = plain_logprobs(backend.model, row.prompt, ids).tolist()
        assert logprobs == pytest.approx(expected, abs=1e-3)
    assert reuse_error(backend, rows[:6]) < 1e-4


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("gemma2", {}, "is a gemma2 model"),
        ("mistral", {"sliding_window": 64}, "context=64"),
    ],
)
def test_a_model_that_a_tree_would_get_wrong_is_refused(tiny_model, tmp_path, kind, more, message):
    with pytest.raises(ConfigError, match=message):
        shaken_backend(model_of_type(kind, tiny_model, tmp_path, **more))


def test_bf16_stays_near_fp32_in_sampling_and_in_the_gradient(tiny_model):
    exact, rough = (
        shaken_backend(tiny_model, cpu_precision=each, token_budget=60, max_answer_tokens=4)
        for each in ("fp32", "bf16")
    )
    rough.restore(exact.snapshot())
    rows = branching_rows(0)
    assert 1e-4 < relative_error(backpropagate(rough, rows), backpropagate(exact, rows)) < 0.05
    with rough.sampling():
        answers = rough.sample([Request(row.prompt, 0) for row in rows], 1.0, 40)
    for row, (ids, logprobs) in zip(rows, answers, strict=True):
        expected = plain_logprobs(exact.model, row.prompt, ids).tolist()
        assert logprobs == pytest.approx(expected, abs=0.2)


def test_an_export_is_the_same_whatever_the_precision_of_training(tiny_model, tmp_path):
    for each in ("fp32", "bf16"):
        backend = shaken_backend(tiny_model, cpu_precision=each)
        backend.restore(shaken_backend(tiny_model).snapshot())
        backend.export(tmp_path / each, "fp32")
    exact, rough = (load_file(tmp_path / each / "model.safetensors") for each in ("fp32", "bf16"))
    assert all(each.equal(rough[name]) for name, each in exact.items())


def test_bf16_keeps_a_change_that_is_far_below_the_residuals_rounding():
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False, dtype=torch.bfloat16))
    [layer] = get_peft_model(plain, LoraConfig(target_modules=["0"])).base_model.model
    rows, residual = torch.randn(2, 4000, 64, dtype=torch.bfloat16)
    fused = Fused(layer, packs=True)
    with torch.no_grad():
        before = fused.with_current_weights()(rows, residual, no_memo).float()
        layer.lora_B["default"].weight.normal_(std=1e-4)
        found = fused.with_current_weights()(rows, residual, no_memo) - before
        true = rows.float() @ layer.get_delta_weight("default").float().T
    assert true.std() < torch.finfo(torch.bfloat16).eps / 20
    assert (found * true).sum() / true.square().sum() == pytest.approx(1, abs=0.1)


def test_gradients_hold_without_onednn(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("playtune.models.prefix_tree.projections._HAS_ONEDNN", False)
    backend = shaken_backend(tiny_model)
    assert parity.sft_error(backend, tmp_path, branching_rows(1), 0) < 1e-4


@pytest.mark.parametrize(
    ("asked", "gain", "ending"),
    [
        ("auto", 2.0, "bf16"),
        ("auto", 1.1, "fp32"),
        ("fp32", 2.0, "fp32"),
        ("bf16", 0.3, "cpu_precision=fp32 is faster)"),
    ],
)
def test_the_precision_follows_the_trial_unless_it_is_given(
    tiny_model, monkeypatch, asked, gain, ending
):
    for module in ("precision", "cpu"):
        monkeypatch.setattr(f"playtune.models.backends.{module}.bf16_gain", lambda: gain)
    backend = shaken_backend(tiny_model, cpu_precision=asked)
    assert backend.description.endswith(ending)
    assert (backend.model.dtype == torch.bfloat16) == ("bf16" in backend.description)


def test_borrowed_weights_are_given_back(tiny_model):
    backend = shaken_backend(tiny_model)
    before = plain_logprobs(backend.model, (5,), (6, 7))
    with backend.model.disable_adapter():
        base = plain_logprobs(backend.model, (5,), (6, 7))
    with backend.using(backend.base_weights):
        assert torch.equal(plain_logprobs(backend.model, (5,), (6, 7)), base)
    assert torch.equal(plain_logprobs(backend.model, (5,), (6, 7)), before)
    assert not torch.allclose(before, base)


@pytest.mark.parametrize("only_avx2", [False, True])
@pytest.mark.parametrize("count", [1, 48, 49])
@pytest.mark.parametrize("outputs", [16, 1100])
def test_every_way_to_multiply_gives_torchs_product(monkeypatch, only_avx2, count, outputs):
    monkeypatch.setattr("playtune.models.prefix_tree.projections._HAS_ONLY_AVX2", only_avx2)
    torch.manual_seed(count)
    rows, weight, onto = (
        torch.randn(count, 128),
        torch.randn(outputs, 128),
        torch.randn(count, outputs),
    )
    frozen, expected = FrozenWeight(weight, packs=True), rows @ weight.T
    assert torch.allclose(frozen.times(rows), expected, atol=1e-4)
    assert torch.allclose(frozen.times(rows, onto.clone()), expected + onto, atol=1e-4)
