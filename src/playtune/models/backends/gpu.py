"""The GPU backend: Unsloth loads, scores and merges, and its colocated vLLM samples."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from playtune.config.settings import ModelSpec
from playtune.models.backends.base import Backend, Scorer
from playtune.models.backends.device import in_compute_dtype
from playtune.models.backends.gpu_loading import load_for_sampler, original_weights
from playtune.models.backends.gpu_trees import SharingOnTrial, UnslothTreeScorer
from playtune.models.backends.model_sampler import ModelSampler
from playtune.models.backends.padding import pad_right, split_padded
from playtune.models.backends.vllm_sampler import VllmSampler
from playtune.models.prefix_tree.head import Pass
from playtune.models.published import load_chat
from playtune.models.samples import Completion, Request, Sample
from playtune.models.weights import Weights
from playtune.utils.errors import ConfigError

# The head of these model types is a plain linear layer. Other types may cap or scale their logits,
# which Unsloth's loss takes into account.
_PLAIN_HEADS = ("llama", "mistral", "qwen2", "qwen3")


class GpuBackend(Backend):
    def __init__(self, spec: ModelSpec, scratch: Path) -> None:
        chat, _ = load_chat(spec)
        model, tokenizer, self._why_no_vllm = load_for_sampler(spec)
        # Take Unsloth's tokenizer for its pad token, but not its template, which Unsloth may have
        # edited.
        super().__init__(spec, model, chat.with_tokenizer(tokenizer))
        self._original: Path | None = None
        self._pad = tokenizer.pad_token_id
        if self._pad in (None, tokenizer.eos_token_id):
            raise ConfigError(
                f"{spec.model} needs a pad token other than its end token, since Unsloth "
                "leaves every pad token out of the loss. Set one in its tokenizer."
            )
        self._sampler = (
            VllmSampler(self, scratch)
            if self.samples_with_vllm
            else ModelSampler(model, self.chat, spec.token_budget, self.decoded)
        )

    @property
    def description(self) -> str:
        dtype = self.model.get_input_embeddings().weight.dtype
        precision = "4-bit" if self.spec.load_in_4bit else str(dtype).split(".")[-1]
        remark = f" ({self._why_no_vllm})" if self._why_no_vllm else ""
        sampler = self._sampler.name + remark
        return f"Unsloth on {self.model.device}, {precision}, sampling with {sampler}"

    @property
    def samples_with_vllm(self) -> bool:
        return hasattr(self.model, "vllm_engine")

    @property
    def checks_drafts(self) -> bool:
        return bool(self.spec.drafts) and self.samples_with_vllm

    @property
    def takes_unsloth_loss(self) -> bool:
        return self.spec.unsloth_loss or self.model.config.model_type not in _PLAIN_HEADS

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

    def read(self, samples: Sequence[Sample], temperature: float) -> list[float]:
        if self.model.config.model_type not in _PLAIN_HEADS:
            raise ConfigError(
                f"playtune cannot read the probabilities of legal moves from {self.spec.model}. "
                "Pass --set grpo.legal_moves=off, or a Llama, Mistral or Qwen model."
            )
        return super().read(samples, temperature)

    def exchange(
        self, requests: Mapping[int, Request], temperature: float, max_tokens: int
    ) -> dict[int, Completion]:
        assert isinstance(self._sampler, VllmSampler)
        return self._sampler.exchange(requests, temperature, max_tokens)

    def switch(self, slot: int, weights: Weights) -> None:
        if isinstance(self._sampler, VllmSampler):
            self._sampler.leave_for(slot)
        with self.stopwatch.part("handover"):
            self.restore(weights)

    @property
    def plain_scorer(self) -> Scorer:
        return _PaddedScorer(self)

    def scorer(self, trainer: Any) -> Scorer:
        budget, plain = self.spec.token_budget, self.plain_scorer
        # Without LoRA, Unsloth trains transformers' own model, whose attention has no hook for
        # prefix trees.
        if not self.spec.prefix_sharing or self.spec.full_training:
            return plain
        shared = UnslothTreeScorer(self.model, budget)
        return SharingOnTrial(trainer, plain, shared, budget, self.say)

    def padded_passes(self, samples: Sequence[Sample]) -> Iterator[Pass]:
        device = self.model.device
        for indices in split_padded(samples, self.spec.token_budget):
            batch = [samples[index] for index in indices]
            ids, mask = (
                tensor.to(device)
                for tensor in pad_right([sample.inputs for sample in batch], self._pad)
            )
            with in_compute_dtype(self.model):
                hidden = self._hidden_states(input_ids=ids, attention_mask=mask, use_cache=False)
            last_of_prompt = torch.tensor(
                [[len(sample.prompt) - 1] for sample in batch], device=device
            )
            is_past_prompt = torch.arange(ids.shape[1], device=device) >= last_of_prompt
            states = hidden[is_past_prompt & mask.bool()]
            yield Pass(indices, states, torch.arange(len(states), device=device))

    def _hidden_states(self, **inputs: Any) -> torch.Tensor:
        # In full training, the model honours the variable below only once it is compiled.
        if self.spec.full_training:
            hidden = self.model.get_decoder()(**inputs).last_hidden_state
        else:
            with patch.dict(os.environ, UNSLOTH_RETURN_HIDDEN_STATES="1"):
                hidden = self.model(**inputs).logits
        if hidden.shape[-1] != self.head.shape[1]:
            raise ConfigError(
                f"Unsloth returns no hidden states for {self.spec.model}. Try a Qwen3 model."
            )
        return hidden  # type: ignore[no-any-return]

    def export_source(self) -> str:
        if not self.spec.has_lora:
            return super().export_source()
        self._original = self._original or original_weights(self.model.config._name_or_path)
        return str(self._original)

    def _save_merged(self, folder: Path, dtype: torch.dtype) -> None:
        # With None, Unsloth keeps the model's own 16-bit dtype.
        wider = dtype if dtype == torch.float32 else None
        # Pass a local path. Given a name, Unsloth asks the Hub even about a cached model.
        with patch.object(self.model.config, "_name_or_path", self.export_source()):
            self.model.save_pretrained_merged(
                str(folder), self.chat.tokenizer, save_method="merged_16bit", dtype=wider
            )


class _PaddedScorer(Scorer):
    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self.head = backend, backend.head

    def run(self, samples: Sequence[Sample]) -> Iterator[Pass]:
        return self._backend.padded_passes(samples)
