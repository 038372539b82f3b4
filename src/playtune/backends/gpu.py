"""The GPU backend: Unsloth loads, scores and merges, and its colocated vLLM samples.

CI has no GPU, so this keeps to the calls that Unsloth's own notebooks and trainers make.
"""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import GenerationConfig

from playtune.backends.base import PROJECTIONS, Backend, loading
from playtune.backends.device import compute_dtype
from playtune.backends.gpu_rows import UnslothRowScorer
from playtune.backends.gpu_samplers import ModelSampler, VllmSampler
from playtune.backends.gpu_trees import UnslothTreeScorer
from playtune.backends.gpu_trial import SharingOnTrial
from playtune.backends.padding import pad_right, split_padded
from playtune.backends.scorer import Scorer
from playtune.config.settings import Settings
from playtune.errors import BadInput
from playtune.model.rows import Answer, Request, Row

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class GpuBackend(Backend):
    def __init__(
        self, settings: Settings, model: Any, tokenizer: Any, scratch: Path, remark: str = ""
    ) -> None:
        super().__init__(settings, model, tokenizer)
        self._remark = remark
        self._pad = tokenizer.pad_token_id
        if self._pad in (None, tokenizer.eos_token_id):
            raise BadInput(
                f"{settings.model} needs a pad token other than its end token, since Unsloth "
                "leaves every pad token out of the loss. Set one in its tokenizer."
            )
        self._sampler = (
            VllmSampler(model, self.chat, scratch)
            if hasattr(model, "vllm_engine")
            else ModelSampler(model, self.chat, settings.token_budget)
        )

    @property
    def description(self) -> str:
        dtype = self.model.get_input_embeddings().weight.dtype
        precision = "4-bit" if self.settings.load_in_4bit else str(dtype).split(".")[-1]
        return (
            f"Unsloth on {self.model.device}, {precision}, sampling with {self._sampler.name}"
            f"{self._remark}"
        )

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self.model.for_inference()
        with self._sampler.awake():
            yield

    def train_mode(self) -> None:
        self.model.for_training()

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Answer]:
        return self._sampler.sample(requests, temperature, max_tokens)

    def scorer(self, trainer: Any) -> Scorer:
        budget = self.settings.token_budget
        plain = UnslothRowScorer(trainer, self._pad, budget)
        if not self.settings.prefix_sharing:
            return plain
        return SharingOnTrial(trainer, plain, UnslothTreeScorer(trainer, budget), budget, self.say)

    def answer_states(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], torch.Tensor]]:
        device, dtype = self.model.device, compute_dtype(self.model)
        for indices in split_padded(rows, self.settings.token_budget):
            own = [rows[index] for index in indices]
            ids, mask = (each.to(device) for each in pad_right([r.inputs for r in own], self._pad))
            with (
                patch.dict(os.environ, UNSLOTH_RETURN_HIDDEN_STATES="1"),
                torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
            ):
                hidden = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
            if hidden.shape[-1] != self.head.shape[1]:
                raise BadInput(
                    f"Unsloth gives no hidden states of {self.settings.model}. Try Qwen3."
                )
            firsts = torch.tensor([[len(row.prompt) - 1] for row in own], device=device)
            is_past_prompt = torch.arange(ids.shape[1], device=device) >= firsts
            yield indices, hidden[is_past_prompt & mask.bool()]

    def _save_merged(self, folder: Path, dtype: torch.dtype) -> None:
        wider = dtype if dtype == torch.float32 else None  # otherwise, the model's own 16 bits
        self.model.save_pretrained_merged(
            str(folder), self.chat.tokenizer, save_method="merged_16bit", dtype=wider
        )


def load_gpu_backend(settings: Settings, scratch: Path) -> GpuBackend:
    remark = ""
    if settings.full_training and settings.sampler != "model":
        settings = settings.model_copy(update={"sampler": "model"})
        remark = " (Unsloth cannot train in full beside vLLM)"
    if settings.sampler == "vllm_or_model":
        try:
            return GpuBackend(settings, *load_with_unsloth(settings, vllm=True), scratch)
        except Exception as error:
            remark = f" (vLLM did not start: {error})"
        gc.collect()  # outside the handler, whose traceback holds the half-built engine
        torch.cuda.empty_cache()
    model, tokenizer = load_with_unsloth(settings, vllm=settings.sampler == "vllm")
    if settings.sampler == "vllm" and not hasattr(model, "vllm_engine"):
        raise BadInput("Unsloth did not start vLLM on this GPU. Pass --set sampler=model.")
    return GpuBackend(settings, model, tokenizer, scratch, remark)


def load_with_unsloth(settings: Settings, vllm: bool) -> tuple[Any, Any]:
    from unsloth import FastLanguageModel

    # A teacher takes the student's loader, since LoRA's patches the classes that this one compiles.
    # A student needs fp32, or its small updates would round to nothing.
    in_full = {"full_finetuning": True, "float32_mixed_precision": settings.lora_rank > 0}
    with loading(settings.model):
        model, tokenizer = FastLanguageModel.from_pretrained(
            model_name=settings.model,
            max_seq_length=settings.context,
            load_in_4bit=settings.load_in_4bit,
            fast_inference=vllm,
            max_lora_rank=min(rank for rank in _VLLM_RANKS if rank >= settings.lora_rank),
            **(in_full if settings.full_training else {}),
        )
    # Beside vLLM, Unsloth rebuilds the model from a stub that lacks the published stop tokens.
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(settings.model)
    if not settings.has_lora:
        return model, tokenizer
    model = FastLanguageModel.get_peft_model(
        model,
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=PROJECTIONS,
        use_gradient_checkpointing="unsloth",
        random_state=settings.seed,
    )
    return model, tokenizer
