"""The CPU backend: transformers and PEFT in fp32, sampling and training on prefix trees."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from playtune.backends.base import PROJECTIONS, Backend, loading
from playtune.config.settings import GRPO, Settings
from playtune.errors import BadInput
from playtune.model.decoding import decode
from playtune.model.rows import Ids, Request, Row
from playtune.model.tree import answer_logprobs, split_into_trees
from playtune.training.loss import dapo_loss


class CpuBackend(Backend):
    def __init__(self, settings: Settings) -> None:
        with loading(settings.model):
            tokenizer = AutoTokenizer.from_pretrained(settings.model)
            model = load_with_lora(settings)
        _require_plain_attention(model.config, settings)
        super().__init__(settings, model, tokenizer)
        # TRL gives a tokenizer a pad token if it has none; the export should not inherit that.
        self._published_tokenizer = copy.deepcopy(tokenizer)

    @property
    def description(self) -> str:
        return f"CPU, {torch.get_num_threads()} threads, fp32"

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self.model.eval()
        yield

    def train_mode(self) -> None:
        self.model.train()

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Ids]:
        answers: dict[int, Ids] = {}
        limit, stop_ids = self.settings.max_answer_tokens, self.chat.stop_ids
        prompts = [request.prompt for request in requests]
        for group in split_into_trees(prompts, self.settings.token_budget):
            batch = [requests[index] for index in group]
            sampled = decode(self.model, batch, limit, temperature, stop_ids)
            answers.update(zip(group, sampled, strict=True))
        return [answers[index] for index in range(len(requests))]

    def trainer_arguments(self) -> dict[str, Any]:
        return {
            "use_cpu": True,
            "bf16": False,
            "optim": "adamw_torch_fused",
            "gradient_checkpointing": False,
        }

    def split(self, rows: Sequence[Row]) -> list[list[Row]]:
        groups = split_into_trees([row.ids for row in rows], self.settings.token_budget)
        return [[rows[index] for index in group] for group in groups]

    @torch.no_grad()
    def logprobs(self, trainer: Any, rows: list[Row]) -> list[torch.Tensor]:
        return answer_logprobs(self.model, rows, trainer.temperature)

    def sft_loss(self, trainer: Any, rows: list[Row], step_tokens: int) -> torch.Tensor:
        return -torch.cat(answer_logprobs(self.model, rows, 1.0)).sum() / step_tokens

    def policy_loss(
        self, trainer: Any, stage: GRPO, rows: list[Row], step_tokens: int
    ) -> torch.Tensor:
        logprobs = answer_logprobs(self.model, rows, stage.temperature)
        return dapo_loss(stage, rows, logprobs) / step_tokens

    def export(self, folder: Path) -> None:
        # A fresh copy, since merging is destructive and TRL has altered the live configuration.
        fresh = load_with_lora(self.settings)
        fresh.load_state_dict(self.model.state_dict())
        fresh.merge_and_unload().to(torch.bfloat16).save_pretrained(folder)
        self._published_tokenizer.save_pretrained(folder)


def load_with_lora(settings: Settings) -> Any:
    model = AutoModelForCausalLM.from_pretrained(
        settings.model, dtype=torch.float32, attn_implementation="sdpa"
    )
    lora = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=PROJECTIONS,
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(settings.seed)
    return get_peft_model(model, lora)


def _require_plain_attention(config: Any, settings: Settings) -> None:
    """A tree's mask replaces the model's own, so windows and recurrent layers would be wrong."""
    layers = set(getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None) or settings.context
    if layers - {"full_attention", "sliding_attention"} or window < settings.context:
        raise BadInput(
            f"The CPU backend needs full attention over the context, which {settings.model} "
            "lacks. Use a model such as Qwen3, Llama or SmolLM2."
        )
