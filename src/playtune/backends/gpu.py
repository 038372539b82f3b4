"""The GPU backend: Unsloth loads, scores and merges, and its colocated vLLM samples.

CI has no GPU, so this keeps to the calls that Unsloth's own notebooks and trainers make.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from playtune.backends.base import PROJECTIONS, Backend, loading
from playtune.backends.gpu_samplers import ModelSampler, VllmSampler
from playtune.backends.padding import answer_columns, policy_inputs, sft_inputs, split_padded
from playtune.config.settings import GRPO, Settings
from playtune.errors import BadInput
from playtune.model.rows import Ids, Request, Row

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
        limit = settings.max_answer_tokens
        self._sampler = (
            VllmSampler(model, self.chat, limit, scratch)
            if hasattr(model, "vllm_engine")
            else ModelSampler(model, self.chat, limit)
        )

    @property
    def description(self) -> str:
        precision = "4-bit" if self.settings.load_in_4bit else str(self._dtype).split(".")[-1]
        return (
            f"Unsloth on {self.model.device}, {precision}, sampling with {self._sampler.name}"
            f"{self._remark}"
        )

    @property
    def _dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.get_input_embeddings().weight.dtype
        return dtype

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self.model.for_inference()
        with self._sampler.awake():
            yield

    def train_mode(self) -> None:
        self.model.for_training()

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Ids]:
        return self._sampler.sample(requests, temperature)

    def trainer_arguments(self) -> dict[str, Any]:
        return {
            "use_cpu": self.model.device.type == "cpu",
            "bf16": self._dtype == torch.bfloat16,
            "fp16": self._dtype == torch.float16,
            "optim": "adamw_torch",  # LoRA's state is too small for 8 bits to matter
        }

    def split(self, rows: Sequence[Row]) -> list[list[Row]]:
        return split_padded(rows, self.settings.token_budget)

    @torch.no_grad()
    def logprobs(self, trainer: Any, rows: list[Row]) -> list[torch.Tensor]:
        inputs = self._on_device(policy_inputs(rows, self._pad))
        table, *_ = trainer._get_per_token_logps_and_entropies(
            self.model,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
            inputs["completion_ids"].shape[1],
        )
        return [line[span] for line, span in zip(table, answer_columns(rows), strict=True)]

    def sft_loss(self, trainer: Any, rows: list[Row], step_tokens: int) -> torch.Tensor:
        with trainer.compute_loss_context_manager():
            mean: torch.Tensor = trainer.compute_loss(
                self.model, self._on_device(sft_inputs(rows, self._pad))
            )
        return mean * (sum(len(row.answer) for row in rows) / step_tokens)

    def policy_loss(
        self, trainer: Any, stage: GRPO, rows: list[Row], step_tokens: int
    ) -> torch.Tensor:
        # The normaliser goes inside: Unsloth's backward pass can ignore a later scaling.
        inputs = policy_inputs(rows, self._pad) | {"num_items_in_batch": torch.tensor(step_tokens)}
        with trainer.compute_loss_context_manager():
            loss: torch.Tensor = trainer.compute_loss(self.model, self._on_device(inputs))
        return loss

    def export(self, folder: Path) -> None:
        self.model.save_pretrained_merged(
            str(folder), self.chat.tokenizer, save_method="merged_16bit"
        )

    def _on_device(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items()}


def load_gpu_backend(settings: Settings, scratch: Path) -> GpuBackend:
    remark = ""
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

    with loading(settings.model):
        model, tokenizer = FastLanguageModel.from_pretrained(
            model_name=settings.model,
            max_seq_length=settings.context,
            load_in_4bit=settings.load_in_4bit,
            fast_inference=vllm,
            max_lora_rank=min(rank for rank in _VLLM_RANKS if rank >= settings.lora_rank),
        )
    # Beside vLLM, Unsloth rebuilds the model from a stub that lacks the published stop tokens.
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(settings.model)
    model = FastLanguageModel.get_peft_model(
        model,
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=PROJECTIONS,
        use_gradient_checkpointing="unsloth",
        random_state=settings.seed,
    )
    return model, tokenizer
