"""The CPU backend: transformers and PEFT, sampling and training on prefix trees."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from playtune.config.settings import ModelSpec
from playtune.models.backends.base import Backend, BySample, Scorer
from playtune.models.backends.precision import bf16_gain, with_precision
from playtune.models.prefix_tree.activations import Activations
from playtune.models.prefix_tree.decoding import Decoder, Decoding
from playtune.models.prefix_tree.head import Pass
from playtune.models.prefix_tree.network import Network
from playtune.models.prefix_tree.scoring import run_passes
from playtune.models.published import PROJECTIONS, load_chat, load_weights
from playtune.models.samples import Completion, Request, Sample
from playtune.models.weights import Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# The room for the sampler's activations. It is smaller in fp32, where everything else already takes
# twice the memory.
ACTIVATION_BYTES = {torch.bfloat16: 2**30, torch.float32: 384 * 2**20}


class CpuBackend(Backend):
    reads_while_sampling = True

    def __init__(self, spec: ModelSpec) -> None:
        spec = with_precision(spec)
        chat, _ = load_chat(spec)
        model = load_with_lora(spec)
        super().__init__(spec, model, chat)
        # TRL adds a pad token to a tokenizer that has none, and the export should not inherit it.
        self._published_tokenizer = copy.deepcopy(chat.tokenizer)
        # Copy the weights. While any of them is a view of the model's file, every page that was
        # read from that file stays in memory.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        self._network = Network(model)
        self._decoders: dict[int, Decoder] = {}
        self._slot, self._is_sampling = 0, False
        self._kept = Activations(ACTIVATION_BYTES[model.dtype] // self._network.bytes_a_token)
        self._kept_for: Weights = {}

    @property
    def description(self) -> str:
        precision: str = self.spec.cpu_precision
        if precision == "bf16" and bf16_gain() < 1:
            precision += " (this processor lacks fast bf16: --set cpu_precision=fp32 is faster)"
        return f"CPU, {torch.get_num_threads()} threads, {precision}"

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self.model.eval()
        self._is_sampling = True
        try:
            yield
        finally:
            self._decoders, self._slot, self._is_sampling = {}, 0, False

    @contextmanager
    def one_step(self) -> Iterator[None]:
        self._kept_for = self.snapshot() if self.spec.has_lora else {}
        try:
            yield
        finally:
            self._kept_for = {}
            self._kept.clear()

    def _activations(self) -> Activations:
        """Return this step's activation cache, or an empty one if another adapter is swapped in."""
        same = (torch.equal(weight, self.live[name]) for name, weight in self._kept_for.items())
        return self._kept if self._kept_for and all(same) else Activations(room=0)

    def switch(self, slot: int, weights: Weights) -> None:
        self.restore(weights)
        self._slot = slot

    def train_mode(self) -> None:
        self.model.train()

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Completion]:
        decoder = self._decoder()
        before = decoder.cache.computed
        answers = decoder.sample(
            requests, Decoding(temperature, max_tokens, self.chat.stop_ids, self.drafter)
        )
        computed, asked = (
            decoder.cache.computed - before,
            sum(len(request.prompt) for request in requests),
        )
        self.prompt_tokens.update(computed=computed, cached=asked - computed)
        return answers

    def _read(self, samples: Sequence[Sample], temperature: float) -> BySample:
        read = self._decoder().read if self._is_sampling else super()._read
        return read(samples, temperature)

    def _decoder(self) -> Decoder:
        if self._slot not in self._decoders:
            budget = self.spec.token_budget
            self._decoders[self._slot] = Decoder(
                self._network, budget, self._activations(), self.decoded
            )
        return self._decoders[self._slot]

    def scorer(self, trainer: Any) -> Scorer:
        return _CpuScorer(self._network, self.spec.token_budget, self._activations)

    def _save_merged(self, folder: Path, dtype: torch.dtype) -> None:
        # Load a fresh copy, since merging is destructive and TRL has altered the live model's
        # configuration.
        fresh = load_with_lora(self.spec.model_copy(update={"cpu_precision": "fp32"}))
        adapter = {
            name: parameter for name, parameter in self.model.named_parameters() if ".lora_" in name
        }
        # Copy only the adapter, because bf16 may have rounded the live model's other weights.
        fresh.load_state_dict(adapter, strict=False)
        fresh.merge_and_unload().to(dtype).save_pretrained(folder)
        self._published_tokenizer.save_pretrained(folder)


class _CpuScorer(Scorer):
    def __init__(
        self, network: Network, budget: int, activations: Callable[[], Activations]
    ) -> None:
        self._network, self._budget, self.head = network, budget, network.head
        self._activations_of_step = activations

    def run(self, samples: Sequence[Sample]) -> Iterator[Pass]:
        return run_passes(self._network, samples, self._budget, self._activations_of_step())


def load_with_lora(spec: ModelSpec) -> Any:
    """Load the model with any fresh LoRA adapter. The adapter is in fp32 at every precision."""
    model = load_weights(spec.model, dtype=DTYPES[spec.cpu_precision], attn_implementation="sdpa")
    if not spec.has_lora:
        return model.requires_grad_(bool(spec.full_training and spec.lora_rank))
    lora = LoraConfig(
        r=spec.lora_rank,
        lora_alpha=spec.lora_alpha,
        target_modules=PROJECTIONS,
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(spec.seed)
    return get_peft_model(model, lora)
