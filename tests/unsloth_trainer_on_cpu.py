"""Runs the GPU backend through the trainers that Unsloth generates, and prints what it saw.

Unsloth's loader needs a driver in this mode, so the model is plain PEFT and the engine a stand-in.
Prefix trees go through Unsloth's real attention dispatch, and FlexAttention's uncompiled form.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

os.environ.update(UNSLOTH_ALLOW_CPU="1", UNSLOTH_COMPILE_DISABLE="1", TORCHDYNAMO_DISABLE="1")
os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_MIXED_PRECISION="bfloat16")  # no autocast

from unsloth.models import rl

os.environ["UNSLOTH_ALLOW_CPU"] = "0"  # the switch that lets it load also stops it patching
rl.PatchFastRL()
os.environ["UNSLOTH_ALLOW_CPU"] = "1"

# isort: split
import numpy as np
import pytest
import torch
import torch.nn.attention.flex_attention as flex
import trl.generation.vllm_generation as trl_vllm
from transformers import AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from unsloth.utils.attention_dispatch import AttentionConfig, AttentionContext, run_attention

import distilling
import parity
import seats
from helpers import (
    branching_rows,
    episode,
    on_call,
    plain_logprobs,
    random_rows,
    run_cli,
    sets,
    settings_for,
    shake_adapter,
    terminate,
    tokens_run,
)
from playtune import GRPO
from playtune.backends import cpu, gpu
from playtune.backends.gpu_trees import UnslothTreeScorer
from playtune.bench import ours, stock
from playtune.bench.jobs import Job
from playtune.bench.workloads import WORDS, Workload
from playtune.distilling.teachers import Teacher
from playtune.distilling.trainer import DistillTrainer
from playtune.model.random_qwen3 import build_random_model
from playtune.model.rows import Request, Row
from playtune.runs.directory import RunDirectory
from playtune.sharing.decoding import Decoder
from playtune.training.grpo import GameTrainer
from playtune.training.rollout import Rollout
from playtune.training.sft import SupervisedTrainer
from robustness import outcome

flex._validate_device = lambda *_: None  # only the compiled form lacks a backward pass on a CPU
sys.modules["vllm"] = SimpleNamespace(SamplingParams=SimpleNamespace)
trl_vllm.is_vllm_available = lambda *_: True
events = []


def attention(module, queries, keys, values, mask, prefix_seg_info=None, **more):
    """Hands a layout on, as Unsloth's Qwen3 layer does."""
    if prefix_seg_info is None:
        return sdpa_attention_forward(module, queries, keys, values, mask, **more)
    batch, heads, length, width = queries.shape
    config = AttentionConfig("sdpa", keys.shape[1], heads // keys.shape[1])
    context = AttentionContext(
        batch, length, length, heads, width, True, None, None, None, prefix_seg_info=prefix_seg_info
    )
    return run_attention(config=config, context=context, Q=queries, K=keys, V=values), None


ALL_ATTENTION_FUNCTIONS["sdpa"] = attention


def hidden_states_if_asked(head, inputs, logits):
    return inputs[0] if os.environ.get("UNSLOTH_RETURN_HIDDEN_STATES") == "1" else logits


def adapter_of(model):
    return {
        name: each.detach().clone() for name, each in model.named_parameters() if "lora" in name
    }


class Engine:
    """Like vLLM, it has its own model, and samples the base unless a request brings an adapter."""

    shared_weights = True

    def __init__(self, settings, trained):
        self.own, self.trained = cpu.load_with_lora(settings), trained
        self.blank = adapter_of(self.own)
        config = SimpleNamespace(model_config=SimpleNamespace(enable_sleep_mode=True))
        self.llm_engine = SimpleNamespace(vllm_config=config)

    def sleep(self, level):
        events.append("sleep")

    def wake_up(self):
        events.append("wake")

    def generate(self, prompts, sampling_params, use_tqdm, lora_request=None):
        adapter = lora_request or self.blank
        live = all(each.equal(adapter[name]) for name, each in adapter_of(self.trained).items())
        has_ids = all(list(prompt) == ["prompt_token_ids"] for prompt in prompts)
        events.append("generate" if lora_request and live and has_ids else "bad request")
        self.own.load_state_dict(adapter, strict=False)
        requests = [
            Request(tuple(prompt["prompt_token_ids"]), own.seed)
            for prompt, own in zip(prompts, sampling_params, strict=True)
        ]
        first = sampling_params[0]
        decoder = Decoder(self.own, first.max_tokens, first.stop_token_ids, token_budget=1024)
        assert first.logprobs == 0
        return [as_vllm_gives(*each) for each in decoder.sample(requests, first.temperature)]


def as_vllm_gives(ids, logprobs):
    pairs = zip(ids, logprobs, strict=True)
    table = [{token: SimpleNamespace(logprob=value)} for token, value in pairs]
    return SimpleNamespace(outputs=[SimpleNamespace(token_ids=list(ids), logprobs=table)])


def load(settings, vllm):
    model = cpu.load_with_lora(settings)
    model.for_training, model.for_inference = lambda **_: model.train(), model.eval
    model.get_output_embeddings().register_forward_hook(hidden_states_if_asked)
    if vllm:
        model.vllm_engine = Engine(settings, model)
        model.fast_generate = model.vllm_engine.generate
        model.load_lora = lambda _, load_tensors: adapter_of(model) if load_tensors else None
    first = next(each for each in model.parameters() if each.requires_grad)
    first.register_hook(lambda _: events.append("backward"))
    return model, AutoTokenizer.from_pretrained(settings.model)


def load_without_vllm(settings, vllm):
    if vllm:
        raise RuntimeError("no kernel for this card")
    return load(settings, vllm)


def whole_run(folder):
    flags = ["backend=gpu", "export=false", "grpo.eval_every=2", "phase2.kl_weight=0.1"]
    options = [part for flag in flags for part in ("--set", flag)]
    status = run_cli("v2_phase_all", "--profile", "smoke", "--out", folder / "run", *options)
    bases = [each.__bases__[1].__name__ for each in (SupervisedTrainer, GameTrainer)]
    return {"status": status, "events": list(events), "bases": bases}


def resumed_run(folder):
    """Interrupted within a stage, against the same run left alone."""
    start = ["--adapter", folder / "run/adapters/sft", "--profile", "smoke", "--out"]
    flags = sets("backend=gpu", "export=false", "final_evaluation=false", "prefix_sharing=false")
    run_cli("v2_phase1", *start, folder / "whole", *flags)
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, RunDirectory, "add_metrics", 2, terminate)
        statuses = [run_cli("v2_phase1", *start, folder / "cut", *flags)]
    statuses.append(run_cli("v2_phase1", "--resume", "--out", folder / "cut"))
    return [*statuses, outcome(folder / "cut") == outcome(folder / "whole")]


def backend_for(tiny_model, folder, **flags):
    return gpu.load_gpu_backend(settings_for(model=tiny_model, backend="gpu", **flags), folder)


def gradient_errors(tiny_model, folder):
    errors = {}
    for path, budget, rows in (
        ("rows", 30, random_rows(1, 11)),
        ("rows", 1024, [Row(row.prompt, (0, *row.answer)) for row in random_rows(1, 11)]),  # a pad
        ("trees", 200, branching_rows(1)),
        ("trees", 4096, branching_rows(2)),
    ):
        backend = backend_for(tiny_model, folder, token_budget=budget, prefix_sharing=False)
        if path == "trees":
            backend.scorer = partial(UnslothTreeScorer, budget=budget)
        errors[f"sft {path} {budget}"] = parity.sft_error(backend, folder, rows, seed=0)
        for case in parity.CASES:
            errors[f"{case} {path} {budget}"] = parity.grpo_error(backend, folder, case, rows, 1)
    return errors


def distillation(tiny_model, folder):
    errors = []
    for case in distilling.CASES:
        backend = backend_for(tiny_model, folder, token_budget=30)
        teacher = Teacher(backend, backend.base_weights)
        errors.append(distilling.distill_error(backend, teacher, folder, case, random_rows(2)))
    events.clear()
    heal = ["distill_heal", "--profile", "smoke", *sets("backend=gpu", "export=false")]
    statuses, letters = [run_cli(*heal, "--out", folder / "healed")], list(events)
    full = sets("full_training=true", "heal.learning_rate=2e-4")
    statuses.append(run_cli(*heal, *full, "--out", folder / "full"))
    base = DistillTrainer.__mro__[3].__name__
    return {"errors": errors, "statuses": statuses, "events": letters, "base": base}


def trial_without_the_hook(tiny_model, folder):
    backend, said = backend_for(tiny_model, folder), []
    backend.say = said.append
    ALL_ATTENTION_FUNCTIONS["sdpa"] = sdpa_attention_forward
    error = parity.sft_error(backend, folder, branching_rows(0), seed=0)
    ALL_ATTENTION_FUNCTIONS["sdpa"] = attention
    return {"said": said, "error": error}


def tokens_for_a_group(tiny_model, folder):
    """Eight answers of five tokens to a prompt of twenty; they are two, four times each."""
    counts = {}
    rows = [Row((5,) * 20, (6 + index % 2,) * 5) for index in range(8)]
    played = [episode(prompt_ids=row.prompt, answer_ids=row.answer) for row in 2 * rows]
    stage = GRPO(name="test", rewards=["none"])
    rollout = Rollout(stage, played, {}, np.array([[0.0, 1] * 4, [1] * 8]))
    for path in ("rows", "trees"):
        backend = backend_for(tiny_model, folder, prefix_sharing=False)
        if path == "trees":
            backend.scorer = partial(UnslothTreeScorer, budget=1024)
        trainer = GameTrainer(backend, stage, lambda _: rollout, folder, lambda *_: None)
        parity.step_of(trainer, 0)  # Unsloth verifies its packing at first
        passes = tokens_run(backend.model)
        parity.step_of(trainer, 0)
        counts[path] = passes
    return counts


def gradient_with_no_rows(tiny_model, folder):
    """Every answer was cut off, in a stage with a KL term."""
    stage = GRPO(name="test", rewards=["none"], kl_weight=0.1)
    played = [episode(prompt_ids=(5, 6), answer_ids=(7, 8), truncated=True)] * 2
    rollout = Rollout(stage, played, {}, np.array([[0.0, 1]]))
    backend = backend_for(tiny_model, folder)
    trainer = GameTrainer(backend, stage, lambda _: rollout, folder, lambda *_: None)
    return parity.step_of(trainer, 0)[0].abs().max().item()


def benchmark(folder):
    build_random_model(folder / "wordy", [f"{WORDS} {WORDS}"])
    flags = {"backend": "gpu", "sampler": "model", "max_answer_tokens": 4}
    workload = Workload("small", 2, 4, 2, prompt_tokens=60, common_tokens=30, answer_tokens=4)
    job = Job(settings_for(model=str(folder / "wordy"), **flags), workload, folder)
    measured = ours.measure(job), stock.measure(job, stock.fastest_micro_batch(job))
    return [(len(each.seconds), each.tokens_generated) for each in measured]


def without_vllm(tiny_model, folder):
    gpu.load_with_unsloth = load_without_vllm
    backend = backend_for(tiny_model, folder, sampler="vllm_or_model")
    shake_adapter(backend.model, seed=0)
    requests = [Request(prompt, 0) for prompt in [(5,), (5, 6, 7, 8), (9, 9)]]

    def greedy(stop_ids):
        decoder = Decoder(backend.model, backend.settings.max_answer_tokens, stop_ids, 1024)
        return [answer.ids for answer in decoder.sample(requests, 0.0)]

    backend.chat.stop_ids |= {greedy(())[0][4]}
    with backend.sampling(), torch.no_grad():
        gaps = [
            plain_logprobs(backend.model, request.prompt, ids, 0.5) - torch.tensor(logprobs)
            for request, (ids, logprobs) in zip(
                requests, backend.sample(requests, 0.5, 40), strict=True
            )
        ]
        return {
            "description": backend.description,
            "answers": [answer.ids for answer in backend.sample(requests, 0.0, 40)],
            "expected": greedy(backend.chat.stop_ids),
            "logprob_gap": torch.cat(gaps).abs().max().item(),
        }


if __name__ == "__main__":
    gpu.load_with_unsloth = load
    tiny, here = sys.argv[1], Path.cwd()
    seen = whole_run(here) | {"resumed": resumed_run(here)}
    for check in (
        gradient_errors,
        distillation,
        trial_without_the_hook,
        tokens_for_a_group,
        gradient_with_no_rows,
    ):
        seen[check.__name__] = check(tiny, here)
    seen["seats"] = seats.errors(partial(backend_for, tiny, here), here)
    seen |= {"benchmark": benchmark(here), "fallback": without_vllm(tiny, here)}
    print(json.dumps(seen))
