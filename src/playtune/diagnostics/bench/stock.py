"""Benchmarks the stock trainer: TRL's own GRPO trainer on a CPU, and Unsloth's on a GPU."""

import os
import random
import timeit
from functools import partial
from itertools import compress, product
from types import SimpleNamespace
from typing import Any

import torch
import trl.trainer.utils
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from playtune.diagnostics.bench.meter import Meter, now
from playtune.diagnostics.bench.results import BenchJob, Measurement, PeerSettings
from playtune.diagnostics.bench.workloads import WORDS, Workload, group_prompts, reply_ids
from playtune.games.types import Messages
from playtune.models.backends import cpu, gpu_loading
from playtune.models.backends.upstream import internal
from playtune.models.chat import Chat
from playtune.models.prefix_tree.head import token_logprobs
from playtune.models.published import loading
from playtune.models.samples import Ids, Sample
from playtune.training.trainer import training_arguments
from playtune.training.unsloth_loss import policy_inputs

# Only micro-batches within these numbers of tokens are tried.
_FEWEST_TOKENS = 250
_MOST_TOKENS = {"cpu": 2500, "gpu": 65_536}
_ATTENTIONS: dict[str, list[str | None]] = {"cpu": ["sdpa", "eager"], "gpu": [None]}
_ROWS_READ = 4
_TIE = 1.03  # A larger micro-batch uses more memory, so it must be faster by this factor.

Loaded = tuple[Any, Any]
"""A model and its tokenizer."""


def measure(job: BenchJob, how: PeerSettings, loaded: Loaded | None = None) -> Measurement:
    trainer, meter = _trainer(job, how, loaded)
    return meter.measure(trainer)


def fastest_settings(job: BenchJob, loaded: Loaded | None = None) -> PeerSettings:
    """Find the micro-batch and attention with the least prefill and training time per sample."""
    trainer, _ = _trainer(job, PeerSettings(1), loaded)
    trainer.current_gradient_accumulation_steps = 1
    getattr(trainer.model, "for_training", trainer.model.train)()
    workload, pace = job.workload, dict[PeerSettings, float]()
    replies = (workload.turns - 1) * len(reply_ids(Chat(trainer.processing_class)))
    shape = workload.prompt_tokens, workload.turns * workload.answer_tokens + replies
    limit = _MOST_TOKENS[job.settings.backend]
    sizes = [size for size in range(1, workload.rollouts + 1) if workload.rollouts % size == 0]
    attentions = _ATTENTIONS[job.settings.backend]
    reading = {
        attention: _reading_seconds(trainer.model, attention, workload) for attention in attentions
    }
    for size, attention in product(sizes, attentions):
        if _FEWEST_TOKENS <= size * sum(shape) <= limit:
            _set_attention(trainer.model, attention)
            try:
                seconds = min(_pass_seconds(trainer, shape, size) for _ in range(2))
            except torch.OutOfMemoryError:
                break
            pace[PeerSettings(size, attention)] = seconds / size
    if not pace:
        return PeerSettings(1)
    best = min(pace, key=lambda how: pace[how] + reading[how.attention])
    alike = (how for how in pace if how.attention == best.attention)
    return next(how for how in alike if pace[how] <= _TIE * pace[best])


@torch.no_grad()
def _reading_seconds(model: Any, attention: str | None, workload: Workload) -> float:
    if not attention:
        return 0.0
    _set_attention(model, attention)
    ids = torch.ones(_ROWS_READ, workload.prompt_tokens, dtype=torch.long)
    seconds = timeit.repeat(lambda: model.get_decoder()(input_ids=ids), number=1, repeat=2)
    return workload.turns * min(seconds) / _ROWS_READ


def _set_attention(model: Any, attention: str | None) -> None:
    if attention:
        model.set_attn_implementation(attention)


def _pass_seconds(trainer: Any, shape: tuple[int, int], size: int) -> float:
    tokenizer, device = trainer.processing_class, trainer.model.device
    words = tokenizer.encode(WORDS)[1:]

    def tokens(count: int) -> Ids:
        return tuple(random.choices(words, k=count))

    # The samples are unrelated, as in a real micro-batch, which TRL has shuffled.
    samples = [Sample(tokens(shape[0]), tokens(shape[1])) for _ in range(size)]
    inputs = policy_inputs(samples, tokenizer.pad_token_id)
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    began = now(device)
    loss = trainer.compute_loss(trainer.model, {k: v.to(device) for k, v in inputs.items()})
    trainer.accelerator.backward(loss)
    return now(device) - began


def _trainer(job: BenchJob, how: PeerSettings, loaded: Loaded | None) -> tuple[Any, Meter]:
    workload, stage, micro_batch = job.workload, job.stage, how.micro_batch
    model, tokenizer = loaded or _load(job)
    _set_attention(model, how.attention)
    if job.settings.backend == "cpu":
        internal("trl.trainer.utils:_ChunkedLogProbFunction")
        trl.trainer.utils._ChunkedLogProbFunction = SimpleNamespace(apply=_logprob_step)
    meter = Meter(job, model)
    endless = {"min_new_tokens": workload.answer_tokens}
    arguments = training_arguments(job.settings, model, stage, job.scratch)
    # Set this on a CPU too, or PEFT would compute LoRA's products in fp32.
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
        # Either of these, if enabled, would cost the stock trainer another forward pass.
        beta=0.0,
        vllm_importance_sampling_correction=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.rollouts // micro_batch,
    )
    prompts = [{"prompt": messages} for messages in group_prompts(workload, Chat(tokenizer))]
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # This hides the warning about `rollout_func`.
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=meter.reward,
        args=config,
        train_dataset=Dataset.from_list(prompts),
        rollout_func=partial(_converse, workload.turns) if workload.turns > 1 else None,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer, meter


def _converse(turns: int, prompts: list[Messages], trainer: Any) -> dict[str, Any]:
    """Roll out conversations as TRL's tool loop does: one row each, with the replies masked."""
    chat = Chat(trainer.processing_class)
    openings, reply = [list(chat.prompt_ids(messages)) for messages in prompts], reply_ids(chat)
    rows: list[list[int]] = [[] for _ in prompts]
    masks: list[list[int]] = [[] for _ in prompts]
    for turn in range(turns):
        so_far = [opening + row for opening, row in zip(openings, rows, strict=True)]
        answers, _ = trainer._generate_single_turn(so_far, None, {}, num_generations=1)
        after = reply if turn < turns - 1 else ()
        for row, mask, answer in zip(rows, masks, answers, strict=True):
            row += [*answer, *after]
            mask += [1] * len(answer) + [0] * len(after)
    return {
        "prompt_ids": openings,
        "completion_ids": rows,
        "logprobs": None,
        "env_mask": masks,
        "sampled_ids": [list(compress(*pair)) for pair in zip(rows, masks, strict=True)],
    }


def _load(job: BenchJob) -> Loaded:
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
    """Replace TRL's log-probability function, which needs Triton, with playtune's.

    The entropy is not computed, since TRL would only log it.
    """
    logprobs = token_logprobs(head, states, torch.arange(len(targets)), targets, temperature)
    return logprobs, torch.zeros_like(logprobs), None, None, None
