"""Runs the GPU backend through the trainers that Unsloth generates, and prints what it saw.

Unsloth's loader needs a driver in this mode, so the model is plain PEFT and the engine a stand-in.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

os.environ.update(UNSLOTH_ALLOW_CPU="1", UNSLOTH_COMPILE_DISABLE="1", TORCHDYNAMO_DISABLE="1")
os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_MIXED_PRECISION="bfloat16")  # no autocast

from unsloth.models import rl

os.environ["UNSLOTH_ALLOW_CPU"] = "0"  # the switch that lets it load also stops it patching
rl.PatchFastRL()
os.environ["UNSLOTH_ALLOW_CPU"] = "1"

# isort: split
import torch
import trl.generation.vllm_generation as trl_vllm
from transformers import AutoTokenizer

import parity
from helpers import run_cli, settings_for, shake_adapter
from playtune.backends import cpu, gpu
from playtune.model.decoding import decode
from playtune.model.rows import Request
from playtune.training.grpo import GameTrainer
from playtune.training.sft import WarmStartTrainer

sys.modules["vllm"] = SimpleNamespace(SamplingParams=SimpleNamespace)
trl_vllm.is_vllm_available = lambda *_: True
events = []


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
        answers = decode(
            self.own, requests, first.max_tokens, first.temperature, first.stop_token_ids
        )
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=list(ids))]) for ids in answers]


def load(settings, vllm):
    model = cpu.load_with_lora(settings)
    model.for_training, model.for_inference = lambda **_: model.train(), model.eval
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


def observe(tiny_model, folder):
    gpu.load_with_unsloth = load
    flags = ["backend=gpu", "export=false", "grpo.eval_every=2", "phase2.kl_weight=0.1"]
    options = [part for flag in flags for part in ("--set", flag)]
    status = run_cli("v2_phase_all", "--profile", "smoke", "--out", folder / "run", *options)
    seen = {"status": status, "events": list(events)}
    seen["bases"] = [each.__bases__[1].__name__ for each in (WarmStartTrainer, GameTrainer)]

    seen["gradient_errors"] = errors = {}
    for budget in (30, 1024):
        settings = settings_for(model=tiny_model, backend="gpu", token_budget=budget)
        backend = gpu.load_gpu_backend(settings, folder)
        errors[f"sft {budget}"] = parity.sft_error(backend, folder, seed=0)
        for case in parity.CASES:
            errors[f"{case} {budget}"] = parity.grpo_error(backend, folder, case, seed=1)

    gpu.load_with_unsloth = load_without_vllm
    backend = gpu.load_gpu_backend(settings.model_copy(update={"sampler": "vllm_or_model"}), folder)
    shake_adapter(backend.model, seed=0)
    requests = [Request(prompt, 0) for prompt in [(5,), (5, 6, 7, 8), (9, 9)]]
    unstopped = decode(backend.model, requests, settings.max_answer_tokens, 0.0, ())
    backend.chat.stop_ids |= {unstopped[0][4]}
    with backend.sampling(), torch.no_grad():
        seen["fallback"] = {
            "description": backend.description,
            "answers": backend.sample(requests, 0.0),
            "expected": decode(
                backend.model, requests, settings.max_answer_tokens, 0.0, backend.chat.stop_ids
            ),
        }
    return seen


if __name__ == "__main__":
    print(json.dumps(observe(sys.argv[1], Path.cwd())))
