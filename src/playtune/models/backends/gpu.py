"""The GPU backend: Unsloth loads, scores and merges, and its colocated vLLM samples."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from playtune.config.settings import Settings
from playtune.models.backends.base import Backend, BySample, Scorer
from playtune.models.backends.device import compute_dtype
from playtune.models.backends.gpu_loading import load_for_sampler, original_weights
from playtune.models.backends.gpu_samplers import ModelSampler, VllmSampler
from playtune.models.backends.gpu_trees import SharingOnTrial, UnslothTreeScorer
from playtune.models.backends.padding import pad_right, split_padded
from playtune.models.prefix_tree.head import token_logprobs
from playtune.models.samples import Completion, Request, Sample
from playtune.utils.errors import ConfigError

# Their head is a bare linear map. Another kind may cap or scale its logits, as Unsloth knows.
_PLAIN_HEADS = ("llama", "mistral", "qwen2", "qwen3")


class GpuBackend(Backend):
    def __init__(self, settings: Settings, scratch: Path) -> None:
        model, tokenizer, self._why_no_vllm = load_for_sampler(settings)
        super().__init__(settings, model, tokenizer)
        self._original: Path | None = None
        self._pad = tokenizer.pad_token_id
        if self._pad in (None, tokenizer.eos_token_id):
            raise ConfigError(
                f"{settings.model} needs a pad token other than its end token, since Unsloth "
                "leaves every pad token out of the loss. Set one in its tokenizer."
            )
        self._sampler = (
            VllmSampler(model, self.chat, scratch, settings.context)
            if self.samples_with_vllm
            else ModelSampler(model, self.chat, settings.token_budget)
        )

    @property
    def description(self) -> str:
        dtype = self.model.get_input_embeddings().weight.dtype
        precision = "4-bit" if self.settings.load_in_4bit else str(dtype).split(".")[-1]
        remark = f" ({self._why_no_vllm})" if self._why_no_vllm else ""
        sampler = self._sampler.name + remark
        return f"Unsloth on {self.model.device}, {precision}, sampling with {sampler}"

    @property
    def samples_with_vllm(self) -> bool:
        return hasattr(self.model, "vllm_engine")

    @property
    def takes_unsloth_loss(self) -> bool:
        return self.settings.unsloth_loss or self.model.config.model_type not in _PLAIN_HEADS

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self.model.for_inference()
        with self._sampler.awake():
            yield

    def train_mode(self) -> None:
        self.model.for_training()

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Completion]:
        return self._sampler.sample(requests, temperature, max_tokens)

    def scorer(self, trainer: Any) -> Scorer:
        budget = self.settings.token_budget
        plain = _PaddedScorer(self)
        if not self.settings.prefix_sharing:
            return plain
        return SharingOnTrial(trainer, plain, UnslothTreeScorer(trainer, budget), budget, self.say)

    def answer_states(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], torch.Tensor]]:
        device, dtype = self.model.device, compute_dtype(self.model)
        for indices in split_padded(samples, self.settings.token_budget):
            own = [samples[index] for index in indices]
            ids, mask = (each.to(device) for each in pad_right([r.inputs for r in own], self._pad))
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                hidden = self._hidden_states(input_ids=ids, attention_mask=mask, use_cache=False)
            firsts = torch.tensor([[len(sample.prompt) - 1] for sample in own], device=device)
            is_past_prompt = torch.arange(ids.shape[1], device=device) >= firsts
            yield indices, hidden[is_past_prompt & mask.bool()]

    def _hidden_states(self, **inputs: Any) -> torch.Tensor:
        if self.settings.full_training:  # its model knows the switch below only once compiled
            hidden = self.model.get_decoder()(**inputs).last_hidden_state
        else:
            with patch.dict(os.environ, UNSLOTH_RETURN_HIDDEN_STATES="1"):
                hidden = self.model(**inputs).logits
        if hidden.shape[-1] != self.head.shape[1]:
            raise ConfigError(
                f"Unsloth gives no hidden states of {self.settings.model}. Try Qwen3."
            )
        return hidden  # type: ignore[no-any-return]

    def export_source(self) -> str:
        if not self.settings.has_lora:
            return super().export_source()
        self._original = self._original or original_weights(self.model.config._name_or_path)
        return str(self._original)

    def _save_merged(self, folder: Path, dtype: torch.dtype) -> None:
        wider = dtype if dtype == torch.float32 else None  # otherwise, the model's own 16 bits
        # Given a name, Unsloth asks the hub even about a model that is cached.
        with patch.object(self.model.config, "_name_or_path", self.export_source()):
            self.model.save_pretrained_merged(
                str(folder), self.chat.tokenizer, save_method="merged_16bit", dtype=wider
            )


@dataclass(frozen=True)
class _PaddedScorer(Scorer):
    backend: Backend

    def passes(self, samples: Sequence[Sample], temperature: float) -> Iterator[BySample]:
        for indices, states in self.backend.answer_states(samples):
            answers, device = [samples[index].answer for index in indices], states.device
            targets = torch.tensor([token for each in answers for token in each], device=device)
            positions = torch.arange(len(targets), device=device)
            logprobs = token_logprobs(self.backend.head, states, positions, targets, temperature)
            yield dict(zip(indices, logprobs.split(list(map(len, answers))), strict=True))
