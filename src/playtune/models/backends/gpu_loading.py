"""Loads a model through Unsloth, with vLLM if possible, and finds the weights to merge into."""

import gc
import json
import logging
import os
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, GenerationConfig

from playtune.config.settings import ModelSpec
from playtune.models.backends.device import standby_allocator
from playtune.models.backends.engine_lifetime import keep_until_exit
from playtune.models.backends.unsloth_import import vllm_import_error
from playtune.models.backends.upstream import internal
from playtune.models.backends.vllm_drafts import starting_with_drafts
from playtune.models.published import PROJECTIONS, forget_sampling_defaults, loading
from playtune.models.sizes import count_cache_values, count_weights
from playtune.utils.errors import ConfigError, PlaytuneError, first_line, is_out_of_memory

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Unsloth treats this value of max_num_seqs as unset, and chooses another itself.
_UNSLOTH_CHOOSES = 256
# A failed engine may leave this many bytes behind, since CUDA's libraries stay loaded.
_MOST_LEFT_BEHIND = 2**31
_ENGINE_OVERHEAD = 2**32  # This is a generous allowance, in bytes, for activations and CUDA graphs.
_SMALL_SHARE = 0.5
_WITH_LESS_MEMORY = "Try --set load_in_4bit=true, or a lower max_num_seqs."
_WITHOUT_VLLM = "Pass --set sampler=model to sample without vLLM."


def load_for_sampler(spec: ModelSpec) -> tuple[Any, Any, str | None]:
    """Return the model, its tokenizer, and the reason for any fallback from vLLM.

    The reason is None unless `sampler` asks for vLLM and the model has no engine.
    """
    if spec.sampler == "model":
        return *load_with_unsloth(spec, vllm=False), None
    if spec.full_training:
        return *load_with_unsloth(spec, vllm=False), "Unsloth cannot train in full beside vLLM"
    may_fall_back = spec.sampler == "vllm_or_model"
    if may_fall_back and (cause := vllm_import_error()):
        return *load_with_unsloth(spec, vllm=False), f"vLLM cannot be imported: {cause}"
    free = torch.cuda.mem_get_info()[0]
    try:
        model, tokenizer = load_with_unsloth(spec, vllm=True)
    except Exception as error:
        if isinstance(error, PlaytuneError) and not may_fall_back:
            raise
        why = f"vLLM did not start: {first_line(error)}"
        if not may_fall_back:
            hints = [_WITH_LESS_MEMORY] if is_out_of_memory(error) else []
            hints += ["Try again without drafts=true."] if spec.drafts else []
            raise ConfigError("\n".join([why, *hints, _WITHOUT_VLLM])) from error
    else:
        if hasattr(model, "vllm_engine"):
            return model, tokenizer, None
        why = "Unsloth did not start vLLM on this GPU"
        if not may_fall_back:
            raise ConfigError(f"{why}. {_WITHOUT_VLLM}")
        return model, tokenizer, why
    # Release the engine outside the `except` block, whose traceback still refers to it.
    _release_failed_engine()
    if (held := free - torch.cuda.mem_get_info()[0]) > _MOST_LEFT_BEHIND:
        raise ConfigError(
            f"{why}\nIt still holds {held / 2**30:.1f} GiB of the GPU. {_WITHOUT_VLLM}"
        )
    return *load_with_unsloth(spec, vllm=False), why


def _release_failed_engine() -> None:
    if "vllm.distributed.parallel_state" in sys.modules:
        # This also undoes vLLM's `gc.freeze`, which would keep a dead engine from being collected.
        internal("vllm.distributed.parallel_state:cleanup_dist_env_and_memory")()
    gc.collect()
    if allocator := standby_allocator():
        allocator.release_pools()
    torch.cuda.empty_cache()


def load_with_unsloth(spec: ModelSpec, vllm: bool) -> tuple[Any, Any]:
    from unsloth import FastLanguageModel

    options: dict[str, Any] = {}
    if spec.full_training:
        # A teacher is loaded in the same way as the student, because the LoRA loader patches the
        # classes that this loader compiles. A student needs fp32, or its small updates would be
        # rounded away.
        options = {"full_finetuning": True, "float32_mixed_precision": spec.lora_rank > 0}
    if vllm and (sequences := spec.max_num_seqs):
        # Check that Unsloth takes this option, since it would silently drop an unknown one.
        internal("unsloth_zoo.vllm_utils:load_vllm", "max_num_seqs")
        options["max_num_seqs"] = sequences + (sequences == _UNSLOTH_CHOOSES)
    if vllm and (share := _share_needed(spec)) < _SMALL_SHARE:
        # Standby mode would fill the GPU with KV cache, whose millions of blocks are cleared one by
        # one.
        os.environ.setdefault("UNSLOTH_VLLM_STANDBY_UTIL_OVERRIDE", "1")
        options["gpu_memory_utilization"] = share
    log_level = os.environ.get("VLLM_LOGGING_LEVEL", "WARNING").upper()
    with loading(spec.model), starting_with_drafts() if vllm and spec.drafts else nullcontext():
        model, tokenizer = FastLanguageModel.from_pretrained(
            model_name=spec.model,
            max_seq_length=spec.context,
            load_in_4bit=spec.load_in_4bit,
            fast_inference=vllm,
            max_lora_rank=min(rank for rank in _VLLM_RANKS if rank >= spec.lora_rank),
            **options,
        )
    if spec.load_in_4bit and all(weight.is_floating_point() for weight in model.parameters()):
        raise ConfigError(
            "Unsloth has loaded 16 bits in place of 4, as it does when bitsandbytes does not work. "
            "Run `python -m bitsandbytes` for the cause, or leave out load_in_4bit."
        )
    if hasattr(model, "vllm_engine"):
        keep_until_exit(model.vllm_engine)
    # Unsloth makes vLLM log everything. That helps at start-up, but it would also log each step's
    # sleep and wake-up.
    if vllm:
        os.environ["VLLM_LOGGING_LEVEL"] = log_level
        logging.getLogger("vllm").setLevel(log_level)
    # With vLLM, Unsloth rebuilds the model from a stub that lacks the published stop tokens.
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(spec.model)
    forget_sampling_defaults(model)
    if not spec.has_lora:
        return model, tokenizer
    model = FastLanguageModel.get_peft_model(
        model,
        r=spec.lora_rank,
        lora_alpha=spec.lora_alpha,
        target_modules=PROJECTIONS,
        use_gradient_checkpointing="unsloth",
        random_state=spec.seed,
    )
    return model, tokenizer


def _share_needed(spec: ModelSpec) -> float:
    """Return the fraction of free GPU memory that vLLM needs if every request fills the context."""
    with loading(spec.model):
        config = AutoConfig.from_pretrained(spec.model)
    tokens = spec.context * (spec.max_num_seqs or _UNSLOTH_CHOOSES)
    values = count_weights(config, 0)[0] + tokens * count_cache_values(config)
    return (2 * values + _ENGINE_OVERHEAD) / torch.cuda.mem_get_info()[0]


def original_weights(loaded: str) -> Path:
    """Return the folder of the 16-bit model, and download the model if necessary.

    `loaded` is the name that Unsloth loaded, which may be Unsloth's own copy or a quantised one.
    """
    if Path(loaded).is_dir():
        return Path(loaded)
    name = internal("unsloth.models.loader_utils:get_model_name")(loaded, load_in_4bit=False)
    with suppress(OSError):  # Without a network, this finds whatever is cached.
        folder = Path(
            snapshot_download(name, allow_patterns=["model*.safetensors*", "config.json"])
        )
        index, shards = folder / "model.safetensors.index.json", ["model.safetensors"]
        if index.exists():
            shards = json.loads(index.read_text())["weight_map"].values()
        if all((folder / shard).exists() for shard in shards):
            return folder
    raise ConfigError(
        f"The export needs the 16-bit weights of {name}, which are not cached and cannot be "
        f"fetched. Where there is a network, run: hf download {name}\n"
        "Or pass --set export=false, and use the export command later."
    )
