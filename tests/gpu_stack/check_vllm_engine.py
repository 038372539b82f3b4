"""Our sampler on the vLLM engine that Unsloth starts, with shared weights, folding and standby."""

import gc
import logging
import sys
import weakref
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

from helpers import plain_logprobs, prefixes, rounding
from playtune.models.samples import Request, Sample
from playtune.utils.errors import ConfigError
from samplers import REQUESTS, ends_and_cuts_answers, follows_each_swap, gaps, shaken


def folds():
    from unsloth_zoo.vllm_utils import _MERGED_ROLLOUT_STATS

    return _MERGED_ROLLOUT_STATS["folds"]


def sample(backend, requests, max_tokens, temperature=1.0, weights=None):
    with backend.player(temperature, weights, max_tokens) as player:
        return player.sample(requests)


@pytest.fixture(params=["folded", "as_lora"])
def way(request, backend, monkeypatch):
    if request.param == "as_lora":
        monkeypatch.setenv("UNSLOTH_VLLM_MERGED_ROLLOUT", "0")
    before = folds()
    yield
    assert (folds() > before) == (request.param == "folded")


def test_vllm_never_learns_that_flashinfer_is_installed(imported, monkeypatch):
    """From capability 9.0 its warm-up would import the package, which Unsloth hides by then."""
    from vllm.utils.flashinfer import has_flashinfer

    assert not has_flashinfer()
    monkeypatch.delitem(sys.modules, "flashinfer")
    assert has_flashinfer.__wrapped__()  # so it is playtune that hides the package


def test_compiling_a_kernel_is_not_reported_as_slow_inference(imported, caplog, monkeypatch):
    """Only a card's worker starts the monitor, so the test starts its part for Triton."""
    import triton
    from vllm.utils import jit_monitor

    monkeypatch.setattr(jit_monitor, "HAS_TRITON", True)
    monkeypatch.setattr(jit_monitor.logger, "handlers", [caplog.handler])
    jit_monitor._setup_triton_autotuning_print()
    jit_monitor._handle_jit_event(backend="Triton", event="compilation", fn_name="quiet")
    assert not caplog.records and not triton.knobs.autotuning.print
    monkeypatch.setattr(jit_monitor.logger, "filters", [])
    jit_monitor._handle_jit_event(backend="Triton", event="compilation", fn_name="loud")
    assert "during inference: loud" in caplog.text


def test_the_engine_shares_the_weights_and_sleeps_between_samples(backend):
    engine = backend.model.vllm_engine
    [address] = engine.apply_model(lambda own: own.model.layers[0].mlp.down_proj.weight.data_ptr())
    assert backend.model.get_decoder().layers[0].mlp.down_proj.weight.data_ptr() == address
    assert engine.llm_engine.is_sleeping()
    with backend.sampling():
        assert not engine.llm_engine.is_sleeping()
    assert engine.llm_engine.is_sleeping()


def test_log_probabilities_follow_each_adapter(backend, way, record_property):
    record_property("sampler_gap", follows_each_swap(backend, REQUESTS))


def test_answers_end_at_a_stop_token_or_at_the_limit(backend, way):
    ends_and_cuts_answers(backend)


def converse(backend, workload):
    from playtune.diagnostics.bench.workloads import PromptGame, group_prompts
    from playtune.games.loop import play

    game = PromptGame(prompts=group_prompts(workload, backend.chat), turns=workload.turns)
    seeds = [group for group in range(workload.groups) for _ in range(workload.group_size)]
    backend.prompt_tokens.clear()
    with backend.player(1.0, max_tokens=workload.answer_tokens) as player:
        return play(game, "train", seeds, [player], 0)


@pytest.mark.parametrize("name", ["portfolio", "conversation", "talkative"])
def test_prompts_are_read_about_once_after_one_handover(backend, way, name, record_property):
    """vLLM caches whole blocks, so each request reads again what lies past its last one."""
    from playtune.diagnostics.bench.workloads import WORKLOADS

    workload = WORKLOADS.get(name) or replace(WORKLOADS["conversation"], answer_tokens=64)
    backend.restore(shaken(backend, 1))
    backend.chat.stop_ids, before = frozenset(), folds()
    turns = [turn for each in converse(backend, workload) for turn in each.turns]
    prompts, counted = [turn.prompt_ids for turn in turns], backend.prompt_tokens
    assert len(turns) == workload.rollouts * workload.turns
    assert counted.total() == sum(map(len, prompts)) and folds() - before <= 1
    distinct = len(prefixes(prompts))
    record_property(f"{name}_tokens", counted["computed"] / distinct)
    record_property(f"{name}_tokens_without_a_cache", counted.total() / distinct)
    assert counted["computed"] <= distinct + 32 * len(prompts)
    assert name != "talkative" or counted["computed"] < 1.2 * distinct
    last = turns[-1]  # nearly all of its prompt came from the cache
    found = gaps(
        backend, None, [Request(last.prompt_ids, 0)], [(last.answer_ids, last.sampler_logprobs)]
    )
    assert found.abs().max() < 2 * rounding(backend.model)


def test_no_answer_comes_from_the_cache_of_earlier_weights(backend, way, monkeypatch):
    """Even if the engine's sleep were to keep its cache."""
    scheduler = backend.model.vllm_engine.llm_engine.engine_core.engine_core.scheduler
    monkeypatch.setattr(scheduler, "reset_prefix_cache", lambda *_, **__: True)
    requests = [Request(tuple(range(10, 140)), 0)]
    for seed in (1, 2):
        backend.restore(shaken(backend, seed))
        backend.prompt_tokens.clear()
        with backend.player(1.0, max_tokens=6) as player:
            answers = [*player.sample(requests), *player.sample(requests)]
        assert backend.prompt_tokens == {"computed": 130 + 2, "cached": 128}
        assert gaps(backend, None, 2 * requests, answers).abs().max() < 2 * rounding(backend.model)


def test_a_match_goes_on_while_others_are_answered_and_repeats_exactly(backend, monkeypatch):
    from playtune.diagnostics.bench.workloads import Workload

    backend.restore(shaken(backend, 1))
    backend.chat.stop_ids = frozenset(range(0, len(backend.head), 8))
    engine, steps = backend.model.vllm_engine.llm_engine, []
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: steps.append(1) or step())
    workload = Workload("ragged", 1, 16, 1, 60, common_tokens=0, answer_tokens=30, turns=6)
    episodes = converse(backend, workload)
    lengths = torch.tensor([[len(turn.answer_ids) for turn in each.turns] for each in episodes])
    longest_match, in_lockstep = lengths.sum(dim=1).max(), lengths.amax(dim=0).sum()
    assert len(steps) <= longest_match + 2 * workload.turns < in_lockstep
    assert converse(backend, workload) == episodes


def test_a_game_that_fails_leaves_the_weights_and_the_engine_as_they_were(backend):
    backend.restore(shaken(backend, 1))
    weight = backend.model.get_decoder().layers[0].mlp.down_proj.weight
    before, backend.chat.stop_ids = weight.clone(), frozenset(range(0, len(backend.head), 8))
    with pytest.raises(KeyError), backend.player(1.0, max_tokens=50) as player:
        answered = player.stream({n: Request((5, 6), n) for n in range(16)})
        raise KeyError
    assert len(answered) < 16 and weight.equal(before)
    assert not backend.model.vllm_engine.llm_engine.has_unfinished_requests()
    follows_each_swap(backend, REQUESTS[:1])


def test_seeds_repeat_and_draw_from_the_whole_distribution(backend):
    backend.restore(shaken(backend, 1))
    requests = [Request(REQUESTS[1].prompt, seed) for seed in (*range(255), 0)]
    first = [answer.ids for answer in sample(backend, requests, 3)]
    assert first == [answer.ids for answer in sample(backend, requests, 3)]
    assert first[0] == first[-1] and len(set(first)) > 230  # the published top-k of 2 allows 8


def test_a_steps_requests_run_at_once(backend, monkeypatch):
    """256 is also Unsloth's word for "choose", and it would choose fewer."""
    scheduler = backend.model.vllm_engine.llm_engine.engine_core.engine_core.scheduler
    schedule, running = scheduler.schedule, []

    def watched(*values, **named):
        planned = schedule(*values, **named)
        running.append(len(planned.num_scheduled_tokens))
        return planned

    monkeypatch.setattr(scheduler, "schedule", watched)
    sample(backend, [Request((5, 6), seed) for seed in range(256)], 2)
    assert max(running) == 256


def test_the_engine_samples_from_weights_that_keep_a_young_adapter(
    backend, monkeypatch, record_property
):
    """By its weights, since bf16's noise in a log-probability is far above so small a change."""
    backend.restore(shaken(backend, 1, 1e-5))
    layer, seen = backend.model.get_decoder().layers[1].mlp.down_proj, []
    [own] = backend.model.vllm_engine.apply_model(lambda model: model.model.layers[1].mlp.down_proj)
    before, true = own.weight.detach().float(), layer.get_delta_weight("default").detach()
    with own.register_forward_pre_hook(lambda *_: seen.append(own.weight.float() - before)):
        sample(backend, REQUESTS[:1], 1)
        monkeypatch.setattr("playtune.models.backends.folding.FoldingGains.applied", nullcontext)
        sample(backend, REQUESTS[:1], 1)
    ours, plain = (float((each * true).sum() / true.square().sum()) for each in seen)
    record_property("young_adapter_kept", ours)
    record_property("young_adapter_kept_by_plain_folding", plain)
    assert plain < 0.5 and ours == pytest.approx(1, abs=0.1)
    assert own.weight.float().equal(before)


def test_two_seats_the_pool_and_the_critic_each_have_their_own_adapter(backend, folder):
    import seats

    def with_settings(**flags):
        backend.spec = backend.spec.model_copy(update=flags)
        return backend

    errors = seats.errors(with_settings, folder)
    assert len(errors) == 9 and max(errors.values()) < 1.5 * rounding(backend.model), errors


def test_legal_moves_are_read_while_the_engine_sleeps(backend, folder, monkeypatch):
    import choosing

    monkeypatch.setattr(backend, "sampling", lambda: pytest.fail("The engine was woken."))
    assert choosing.legal_moves_error(backend, folder, "playouts") < 2 * rounding(backend.model)


def test_the_gap_to_the_trainer_is_corrected_by_default(backend, folder):
    import numpy as np

    import parity
    from helpers import episode
    from playtune import GRPO
    from playtune.training.grpo import GameGRPOTrainer
    from playtune.training.rollout import Rollout

    rows = [Sample((5, 6, 7), (8 + n, 9)) for n in range(2)]
    with torch.no_grad():  # as if the sampler had found them ten times less likely
        sampled = [plain_logprobs(backend.model, r.prompt, r.answer) - np.log(10) for r in rows]
    played = [
        episode(prompt_ids=row.prompt, answer_ids=row.answer, sampler_logprobs=tuple(own.tolist()))
        for row, own in zip(rows, sampled, strict=True)
    ]

    def step(**flags):
        stage = GRPO(name="test", rewards=["none"], **flags)
        rollout = Rollout(stage, played, {}, np.array([[0.0, 1]]))
        trainer = GameGRPOTrainer(backend, stage, lambda _: rollout, folder)
        return parity.step_of(trainer, 0)[0].norm(), trainer.scalars.get("train/mismatch/truncated")

    (usual, share), (uncorrected, no_share) = step(), step(importance_cap=0)
    assert float(usual / uncorrected) == pytest.approx(2, rel=0.02)
    assert (share, no_share) == (1, None)


def test_a_tiny_model_does_not_fill_the_card_with_cache(backend):
    config = backend.model.vllm_engine.llm_engine.vllm_config
    assert config.model_config.enable_sleep_mode
    assert 0.2 < config.cache_config.gpu_memory_utilization < 0.3


def test_the_engine_does_not_log_each_sleep(backend):
    assert logging.getLogger("vllm").getEffectiveLevel() == logging.WARNING


@pytest.mark.parametrize("turns", [1, 3])
def test_both_sides_of_the_benchmark_take_their_steps_on_one_engine(
    backend, folder, monkeypatch, turns
):
    from playtune.diagnostics.bench.workloads import WORKLOADS, Workload
    from playtune.diagnostics.doctor.checks import ModelChecks

    small = Workload(
        "small", 2, 2, 2, prompt_tokens=80, common_tokens=30, answer_tokens=3, turns=turns
    )
    monkeypatch.setitem(WORKLOADS, "portfolio", small)
    monkeypatch.setattr(
        "playtune.diagnostics.bench.meter._matmul_rate", lambda *_: 1
    )  # a card's size
    monkeypatch.setattr("playtune.diagnostics.bench.meter.peak_memory", lambda _: 1)
    monkeypatch.setattr("playtune.diagnostics.bench.stock._FEWEST_TOKENS", 300)
    assert ModelChecks(backend, backend.spec, folder).run("speed").figures["speedup"] > 0
    backend.model.vllm_engine.sleep(level=1)


def test_a_context_that_unsloth_shortens_is_an_error(load, backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (2**20, 16 * 2**30))
    with pytest.raises(ConfigError, match="room for 256 tokens, and context is 2048"):
        load()


@pytest.fixture
def failing_engine(backend, monkeypatch):
    """It fails once its weights are loaded. Gives references to those."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    weights = []

    def fail(worker):
        weights.extend(map(weakref.ref, worker.model_runner.model.parameters()))
        raise RuntimeError("no kernel image for this card\nand much more")

    monkeypatch.setattr(CPUWorker, "compile_or_warm_up_model", fail)
    return weights


def test_an_engine_that_fails_is_an_error_with_its_cause(load, failing_engine):
    with pytest.raises(
        ConfigError, match="did not start: no kernel image for this card\nPass --set"
    ):
        load()


def test_the_fallback_frees_the_engine_says_why_and_samples(load, failing_engine):
    gc.disable()  # it must not be left to chance
    try:
        backend = load(sampler="vllm_or_model")
        assert failing_engine and not [each for each in failing_engine if each() is not None]
    finally:
        gc.enable()
    assert backend.description.endswith("(vLLM did not start: no kernel image for this card)")
    follows_each_swap(backend, REQUESTS[:1])


def test_the_fallback_frees_an_engine_that_had_started_and_its_pools(load, backend, monkeypatch):
    """vLLM exempts all that it has built from garbage collection."""
    weights, allocator = [], MagicMock(pointer_to_data={})

    def fail(engine, **_):
        weights.extend(*engine.apply_model(lambda own: list(map(weakref.ref, own.parameters()))))
        monkeypatch.setattr("vllm.device_allocator.cumem.CuMemAllocator.instance", allocator)
        raise RuntimeError("its weights cannot be shared")

    monkeypatch.setattr("unsloth_zoo.vllm_utils.get_vllm_state_dict", fail)
    assert not load(sampler="vllm_or_model").samples_with_vllm
    assert weights and not [each for each in weights if each() is not None]
    allocator.release_pools.assert_called_once_with()  # the allocator exists only on a card


def test_a_fallback_that_cannot_free_the_card_says_so(load, failing_engine, monkeypatch):
    free = lambda *_: ((8 if failing_engine else 15) * 2**30, 16 * 2**30)  # noqa: E731
    monkeypatch.setattr(torch.cuda, "mem_get_info", free)
    with pytest.raises(ConfigError, match=r"still holds 7\.0 GiB.*sampler=model"):
        load(sampler="vllm_or_model")
