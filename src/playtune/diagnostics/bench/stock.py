"""The peer in the benchmark: TRL's own GRPO trainer on a CPU, and Unsloth's on a GPU."""

import random
from types import SimpleNamespace
from typing import Any

import torch
import trl.trainer.utils
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from playtune.diagnostics.bench.meter import Meter, now
from playtune.diagnostics.bench.results import Job, Measurement
from playtune.diagnostics.bench.workloads import WORDS, group_prompts
from playtune.models.backends import cpu, gpu_loading
from playtune.models.backends.base import loading
from playtune.models.backends.upstream import internal
from playtune.models.chat import Chat
from playtune.models.prefix_tree.head import token_logprobs
from playtune.models.samples import Ids, Sample
from playtune.training.trainer import training_arguments
from playtune.training.unsloth_loss import policy_inputs

# The sizes of micro-batch that are worth a try, in tokens.
_FEWEST_TOKENS = 250
_MOST_TOKENS = {"cpu": 2500, "gpu": 65_536}
_TIE = 1.03  # a larger micro-batch must win by more, since it takes more memory

Loaded = tuple[Any, Any]
"""A model and its tokenizer."""


def measure(job: Job, micro_batch: int, loaded: Loaded | None = None) -> Measurement:
    trainer, meter = _trainer(job, micro_batch, loaded)
    return meter.measure(trainer)


def fastest_micro_batch(job: Job, loaded: Loaded | None = None) -> int:
    """The samples in a forward and backward pass that take the least time for each sample."""
    workload = job.workload
    trainer, _ = _trainer(job, 1, loaded)
    trainer.current_gradient_accumulation_steps = 1
    getattr(trainer.model, "for_training", trainer.model.train)()
    row_tokens, limit = (
        workload.prompt_tokens + workload.answer_tokens,
        _MOST_TOKENS[job.settings.backend],
    )
    pace: dict[int, float] = {}
    for size in range(1, workload.rollouts + 1):
        if workload.rollouts % size == 0 and _FEWEST_TOKENS <= size * row_tokens <= limit:
            try:
                pace[size] = min(_pass_seconds(trainer, job, size) for _ in range(2)) / size
            except torch.OutOfMemoryError:
                break
    return next((size for size in pace if pace[size] <= _TIE * min(pace.values())), 1)


def _pass_seconds(trainer: Any, job: Job, size: int) -> float:
    tokenizer, device = trainer.processing_class, trainer.model.device
    workload, words = job.workload, tokenizer.encode(WORDS)[1:]

    def tokens(count: int) -> Ids:
        return tuple(random.choices(words, k=count))

    # Unrelated samples, as in a real micro-batch, which TRL has shuffled.
    samples = [
        Sample(tokens(workload.prompt_tokens), tokens(workload.answer_tokens)) for _ in range(size)
    ]
    inputs = policy_inputs(samples, tokenizer.pad_token_id)
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    began = now(device)
    loss = trainer.compute_loss(trainer.model, {k: v.to(device) for k, v in inputs.items()})
    trainer.accelerator.backward(loss)
    return now(device) - began


def _trainer(job: Job, micro_batch: int, loaded: Loaded | None) -> tuple[Any, Meter]:
    workload, stage = job.workload, job.stage
    model, tokenizer = loaded or _load(job)
    if job.settings.backend == "cpu":
        internal("trl.trainer.utils:_ChunkedLogProbFunction")
        trl.trainer.utils._ChunkedLogProbFunction = SimpleNamespace(apply=_logprob_step)
    meter = Meter(job, model)
    endless = {"min_new_tokens": workload.answer_tokens}
    arguments = training_arguments(job.settings, model, stage, job.scratch)
    # On a CPU too, or PEFT would take LoRA's products in fp32.
    arguments["bf16"] = model.get_input_embeddings().weight.dtype == torch.bfloat16
    config = GRPOConfig(
        **arguments,
        num_generations=workload.group_size,
        max_completion_length=workload.answer_tokens,
        generation_kwargs={"ignore_eos": True} if hasattr(model, "vllm_engine") else endless,
        chat_template_kwargs={"enable_thinking": False},
        temperature=stage.temperature,
        loss_type="dapo",
        mask_truncated_completions=False,
        # Each of these would cost it another forward pass.
        beta=0.0,
        vllm_importance_sampling_correction=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.rollouts // micro_batch,
    )
    prompts = [{"prompt": each} for each in group_prompts(workload, Chat(tokenizer))]
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=meter.reward,
        args=config,
        train_dataset=Dataset.from_list(prompts),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer, meter


def _load(job: Job) -> Loaded:
    if job.settings.backend == "gpu":
        return gpu_loading.load_with_unsloth(job.settings, vllm=job.settings.sampler != "model")
    with loading(job.settings.model):
        return cpu.load_with_lora(job.settings), AutoTokenizer.from_pretrained(job.settings.model)


def _logprob_step(
    states: torch.Tensor,
    head: torch.Tensor,
    bias: None,
    targets: torch.Tensor,
    temperature: float,
    *_: Any,
) -> tuple[torch.Tensor | None, ...]:
    """TRL's needs Triton, so it gets ours. It is spared the entropy, which it would only log."""
    logprobs = token_logprobs(head, states, torch.arange(len(targets)), targets, temperature)
    return logprobs, torch.zeros_like(logprobs), None, None, None
