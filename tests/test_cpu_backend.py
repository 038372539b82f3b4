import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parity
from helpers import plain_logprobs, random_rows, run_cli, settings_for, shake_adapter
from playtune.backends.cpu import CpuBackend
from playtune.model.decoding import decode
from playtune.model.rows import Request
from playtune.model.tree import answer_logprobs, split_into_trees


def shaken_backend(tiny_model, **flags):
    backend = CpuBackend(settings_for(model=str(tiny_model), **flags))
    shake_adapter(backend.model, seed=0)
    return backend


@pytest.mark.parametrize("budget", [12, 1024])
@pytest.mark.parametrize("case", parity.CASES)
def test_grpo_gradient_equals_the_row_by_row_one(tiny_model, tmp_path, case, budget):
    backend = shaken_backend(tiny_model, token_budget=budget)
    for seed in range(3):
        assert parity.grpo_error(backend, tmp_path, case, seed) < 1e-4


@pytest.mark.parametrize("budget", [12, 1024])
def test_sft_gradient_equals_the_row_by_row_one(tiny_model, tmp_path, budget):
    assert parity.sft_error(shaken_backend(tiny_model, token_budget=budget), tmp_path, 0) < 1e-4


def tokens_run(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: counts.append(inputs[0].numel())
    )
    return counts


def prefixes(sequences):
    return {tuple(each[:end]) for each in sequences for end in range(1, len(each) + 1)}


def test_scoring_runs_each_distinct_token_once(tiny_model):
    model, rows = shaken_backend(tiny_model).model, random_rows(0)
    counts = tokens_run(model)
    answer_logprobs(model, rows, 1.0)
    assert counts == [len(prefixes(row.ids[:-1] for row in rows))]


def test_identical_requests_are_decoded_once(tiny_model):
    model = shaken_backend(tiny_model).model
    counts = tokens_run(model)
    decode(model, [Request((5, 6, 7), seed) for seed in range(8)], 4, 0.0, stop_ids=())
    assert counts == [3, 1, 1, 1]


def test_greedy_decoding_equals_generate(tiny_model):
    backend = shaken_backend(tiny_model, token_budget=10, max_answer_tokens=8)

    def generate(prompt):
        output = backend.model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        return tuple(output[0, len(prompt) :].tolist())

    prompts = [row.prompt for row in random_rows(1)]
    prompts.append(prompts[0] + generate(prompts[0])[:3])  # one prompt continues another
    answers = backend.sample([Request(prompt, 0) for prompt in prompts], 0.0)
    assert answers == [generate(prompt) for prompt in prompts]


def test_an_answer_ends_at_its_stop_token(tiny_model):
    model, request = shaken_backend(tiny_model).model, Request((5, 6), 3)
    [whole] = decode(model, [request], 8, 1.0, stop_ids=())
    [stopped] = decode(model, [request], 8, 1.0, stop_ids={whole[3]})
    assert stopped == whole[: whole.index(whole[3]) + 1]


def test_samples_follow_the_models_distribution(tiny_model):
    model, draws = shaken_backend(tiny_model).model, 3000
    requests = [Request((5, 6, 7), seed) for seed in range(draws)]
    for answer, count in Counter(decode(model, requests, 2, 0.4, ())).most_common(5):
        chance = plain_logprobs(model, (5, 6, 7), answer, 0.4).sum().exp().item()
        assert count == pytest.approx(draws * chance, abs=4 * math.sqrt(draws * chance))


def test_an_answer_does_not_depend_on_its_neighbours(tiny_model):
    backend = shaken_backend(tiny_model, max_answer_tokens=6)
    requests = [Request(row.prompt, seed) for seed, row in enumerate(random_rows(2))]
    assert backend.sample(requests, 1.0) == [backend.sample([one], 1.0)[0] for one in requests]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8)), st.integers(1, 20))
def test_trees_keep_every_sequence_and_their_budget(sequences, budget):
    groups = split_into_trees(sequences, budget)
    assert sorted(index for group in groups for index in group) == list(range(len(sequences)))
    for group in groups:
        own = [sequences[index] for index in group]
        assert len(prefixes(own)) <= max(budget, *map(len, own))


def test_borrowed_weights_are_given_back(tiny_model):
    backend = shaken_backend(tiny_model)
    before = plain_logprobs(backend.model, (5,), (6, 7))
    with backend.model.disable_adapter():
        base = plain_logprobs(backend.model, (5,), (6, 7))
    with backend.using(backend.base_weights):
        assert torch.equal(plain_logprobs(backend.model, (5,), (6, 7)), base)
    assert torch.equal(plain_logprobs(backend.model, (5,), (6, 7)), before)
    assert not torch.allclose(before, base)


def test_doctor_passes_on_a_sound_backend(capsys):
    assert run_cli("doctor", "--cpu") == 0
    assert capsys.readouterr().out.count("\nok ") == 4


def test_doctor_catches_a_sampler_on_the_base_model_and_a_wrong_gradient(monkeypatch, capsys):
    sample, loss = CpuBackend.sample, CpuBackend.policy_loss

    def sample_base(self, *arguments, **keywords):
        with self.model.disable_adapter():
            return sample(self, *arguments, **keywords)

    monkeypatch.setattr(CpuBackend, "sample", sample_base)
    monkeypatch.setattr(CpuBackend, "policy_loss", lambda *a, **k: 2 * loss(*a, **k))
    assert run_cli("doctor", "--cpu") == 2
    assert "the sampler follows the live adapter; the GRPO gradient" in capsys.readouterr().err
