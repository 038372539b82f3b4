"""Reads an adapter's weights, from playtune or from elsewhere, as PEFT would apply them."""

from pathlib import Path

import torch
from peft import PeftConfig, load_peft_weights
from peft.tuners.tuners_utils import check_target_module_exists
from transformers import AutoTokenizer

from playtune.config.adapters import MERGE_IT
from playtune.config.chat_template import TOKENIZER_FILE
from playtune.config.settings import ModelSpec
from playtune.models.chat import Chat
from playtune.models.published import PROJECTIONS
from playtune.utils.errors import ConfigError


def read_adapter(
    folder: str, fresh: dict[str, torch.Tensor], chat: Chat, spec: ModelSpec
) -> dict[str, torch.Tensor]:
    """Return the weights of the adapter in `folder`, under the same names as `fresh` has.

    `fresh` is a newly initialised adapter. A projection that the saved adapter does not target
    keeps its fresh weights, which leave the model unchanged but can be trained.
    """
    try:
        weights: dict[str, torch.Tensor] = load_peft_weights(folder, device="cpu")
        config = PeftConfig.from_pretrained(folder)
        has_tokenizer = Path(folder, TOKENIZER_FILE).is_file()
        tokenizer = AutoTokenizer.from_pretrained(folder) if has_tokenizer else chat.tokenizer
    except Exception as error:
        raise ConfigError(f"The adapter in {folder} cannot be read: {error}") from error
    if unsupported := [name for name in weights if not _is_lora_of_a_projection(name)]:
        raise ConfigError(
            f"The adapter in {folder} also holds "
            f"{unsupported[0].removeprefix('base_model.model.')}, "
            f"and playtune trains LoRA on the seven projections only. {MERGE_IT}"
        )
    if not weights or not all(_fits(name, weights, fresh) for name in weights):
        raise ConfigError(
            f"The adapter in {folder} is not a LoRA of rank {spec.lora_rank} for "
            f"{spec.model}. Pass the model that it was trained on to --model."
        )
    example = chat.rendered_examples()[-1] + chat.sample_prompt
    if tuple(tokenizer.encode(example, add_special_tokens=False)) != chat.encode(example):
        raise ConfigError(
            f"The adapter in {folder} was saved with a tokenizer that has other tokens than "
            f"{spec.model}. {MERGE_IT}"
        )
    # PEFT applies only the layers that the configuration targets, and ignores any other weights.
    return fresh | {
        name: weight
        for name, weight in weights.items()
        if not config.target_modules or check_target_module_exists(config, _layer_of(name))
    }


def _layer_of(name: str) -> str:
    return name.partition(".lora_")[0].removeprefix("base_model.model.")


def _is_lora_of_a_projection(name: str) -> bool:
    layer, _, part = name.partition(".lora_")
    return layer.rpartition(".")[2] in PROJECTIONS and part in ("A.weight", "B.weight")


def _fits(name: str, weights: dict[str, torch.Tensor], fresh: dict[str, torch.Tensor]) -> bool:
    layer = name.partition(".lora_")[0]
    is_paired = all(f"{layer}.lora_{side}.weight" in weights for side in "AB")
    return is_paired and name in fresh and weights[name].shape == fresh[name].shape
