"""Benchmarks the stock trainer: TRL's own GRPO trainer on a CPU, and Unsloth's on a GPU."""

import os
import random
import timeit
from collections.abc import Callable
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import trl.trainer.utils
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from playtune.config.settings import GRPO, Settings
from playtune.diagnostics.bench.meter import Meter, now
from playtune.diagnostics.bench.results import BenchJob, Measurement, PeerSettings
from playtune.diagnostics.bench.stock_games import StockGames
from playtune.diagnostics.bench.workloads import (
    WORDS,
    PromptGame,
    Workload,
    group_prompts,
    reply_ids,
)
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
    workload, (model, tokenizer) = job.workload, (loaded := loaded or load(job.settings))
    meter, prompts, games = Meter(job, model), group_prompts(workload, Chat(tokenizer)), None
    if workload.turns > 1:
        games = StockGames(PromptGame(prompts=prompts, turns=workload.turns))
        prompts = [games.prompt(seed) for seed in range(len(prompts))]
    endless = {"min_new_tokens": workload.answer_tokens}
    generation = {"ignore_eos": True} if hasattr(model, "vllm_engine") else endless
    shared = loaded, job.settings, job.stage, job.scratch
    return stock_trainer(*shared, how, prompts, meter.reward, games, generation), meter


def stock_trainer(
    loaded: Loaded,
    settings: Settings,
    stage: GRPO,
    scratch: Path,
    how: PeerSettings,
    prompts: list[Messages],
    reward: Callable[..., list[float]],
    games: StockGames | None,
    generation: dict[str, Any] | None = None,
) -> Any:
    """Return a stock trainer with the stage's sizes and optimizer settings."""
    model, tokenizer = loaded
    _set_attention(model, how.attention)
    if settings.backend == "cpu":
        internal("trl.trainer.utils:_ChunkedLogProbFunction")
        trl.trainer.utils._ChunkedLogProbFunction = SimpleNamespace(apply=_logprob_step)
    arguments = training_arguments(settings, model, stage, scratch)
    # Set this on a CPU too, or PEFT would compute LoRA's products in fp32.
    arguments["bf16"] = model.get_input_embeddings().weight.dtype == torch.bfloat16
    config = GRPOConfig(
        **arguments,
        num_generations=stage.group_size,
        max_completion_length=settings.max_answer_tokens,
        generation_kwargs=generation,
        chat_template_kwargs={"enable_thinking": False},
        temperature=stage.temperature,
        loss_type="dapo",
        mask_truncated_completions=False,
        shuffle_dataset=False,
        # Either of these, if enabled, would cost the stock trainer another forward pass.
        beta=0.0,
        vllm_importance_sampling_correction=False,
        per_device_train_batch_size=how.micro_batch,
        gradient_accumulation_steps=stage.answers_per_step // how.micro_batch,
    )
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # This hides the warning about `rollout_func`.
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": messages} for messages in prompts]),
        rollout_func=games,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def load(settings: Settings) -> Loaded:
    if settings.backend == "gpu":
        without_drafts = settings.model_copy(update={"drafts": False})
        return gpu_loading.load_with_unsloth(without_drafts, vllm=settings.sampler != "model")
    with loading(settings.model):
        return cpu.load_with_lora(settings), AutoTokenizer.from_pretrained(settings.model)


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
