"""Reads a model's configuration and chat format, and refuses one that cannot be trained.

Only `load_weights` fetches the weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from playtune.config.settings import ModelSpec
from playtune.models.chat import Chat
from playtune.models.prefix_tree.network import MODEL_TYPES
from playtune.utils.errors import ConfigError, first_line

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_ANOTHER_MODEL = "Pass a text model such as Qwen3 or Llama to --model."


def load_chat(spec: ModelSpec) -> tuple[Chat, Any]:
    """Return the chat format and the configuration of `spec.model`."""
    with loading(model := spec.model):
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        require_trainable(config, spec)
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    # Without tokenizer files, transformers builds an empty tokenizer instead of failing.
    if not tokenizer.encode("text", add_special_tokens=False):
        raise ConfigError(f"{model} has no tokenizer files. Save the model's tokenizer there too.")
    stops = getattr(config, "eos_token_id", None)
    with suppress(OSError):
        stops = GenerationConfig.from_pretrained(model).eos_token_id
    return Chat(tokenizer, stops, spec.thinking, spec.chat_template), config


def load_weights(model: str, **options: Any) -> Any:
    """Load a whole model with plain transformers, and refuse one with missing weights.

    transformers itself would initialise those weights at random.
    """
    with loading(model):
        loaded, report = AutoModelForCausalLM.from_pretrained(
            model, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(
            f"{model} lacks {len(missing)} of its weights, such as {missing[0]}. Download or save "
            "it again, as a whole causal language model."
        )
    forget_sampling_defaults(loaded)
    return loaded


def forget_sampling_defaults(model: Any) -> None:
    """Keep only the end tokens of a loaded model's `generation_config`.

    Its other settings would change what `generate` samples. Also, transformers loads some
    combinations that it then refuses to save, such as a temperature without `do_sample`.
    """
    model.generation_config = GenerationConfig(eos_token_id=model.generation_config.eos_token_id)


def prompts_alike(spec: ModelSpec, other: ModelSpec) -> bool:
    """Tell whether the chat templates of two adapters of one model render a prompt alike."""
    if spec.chat_template == other.chat_template:
        return True
    ours, theirs = (load_chat(model_spec)[0] for model_spec in (spec, other))
    return ours.sample_prompt == theirs.sample_prompt


def require_trainable(config: Any, spec: ModelSpec) -> None:
    if obstacle := _not_a_text_model(config) or _quantised(config, spec):
        raise ConfigError(f"{spec.model} {obstacle}")
    if spec.backend == "cpu":
        _require_plain_model(config, spec)
    elif config.model_type not in MODEL_TYPES and not _has_projections(config):
        raise ConfigError(
            f"{spec.model} is a {config.model_type} model, and has none of the layers that "
            f"playtune trains ({', '.join(PROJECTIONS)}). {_ANOTHER_MODEL}"
        )


def _not_a_text_model(config: Any) -> str | None:
    if any(getattr(config, f"{sense}_config", None) for sense in ("vision", "audio")):
        return f"also takes images or sound, and playtune trains text models only. {_ANOTHER_MODEL}"
    # A model with tied embeddings can be trained even if it was saved without a head.
    is_tied = getattr(config, "tie_word_embeddings", False)
    other_heads = [
        name
        for name in config.architectures or ()
        if not name.endswith(("ForCausalLM", "LMHeadModel")) and ("For" in name or not is_tied)
    ]
    if other_heads or getattr(config, "is_encoder_decoder", False):
        kind = other_heads[0] if other_heads else config.model_type
        return f"is a {kind}, and not a causal language model. {_ANOTHER_MODEL}"
    return None


def _quantised(config: Any, spec: ModelSpec) -> str | None:
    """Return why the model's quantisation prevents training, or None if it does not.

    Unsloth can train on bitsandbytes weights, and finds the unquantised model for the export.
    """
    if not (quantisation := getattr(config, "quantization_config", None)):
        return None
    method = dict(quantisation).get("quant_method", "an unknown method")
    if method == "bitsandbytes" and spec.backend == "gpu":
        return None
    return (
        f"is quantised with {method}, which the {spec.backend.upper()} backend cannot train. "
        "Pass the unquantised model to --model; on a GPU, --set load_in_4bit=true saves memory."
    )


def _has_projections(config: Any) -> bool:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    return any(name.rpartition(".")[2] in PROJECTIONS for name, _ in model.named_modules())


def _require_plain_model(config: Any, spec: ModelSpec) -> None:
    """Refuse a model that the CPU backend cannot run exactly.

    The prefix tree replaces the model's attention and head with its own, so the model's must do
    nothing extra, such as use a sliding window.
    """
    if config.model_type not in MODEL_TYPES:
        raise ConfigError(
            f"{spec.model} is a {config.model_type} model, which the CPU backend cannot run. "
            f"Use one of these model types: {', '.join(MODEL_TYPES)}."
        )
    if (window := getattr(config, "sliding_window", None)) and window < spec.context:
        raise ConfigError(
            f"{spec.model} attends to a window of {window} tokens, and the CPU backend needs "
            f"attention over the whole context. Pass --set context={window}."
        )


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Turn a wrong name, a missing folder, damaged weights or no network into a `ConfigError`."""
    try:
        yield
    except SafetensorError as error:
        raise ConfigError(
            f"The weights of {model} are damaged: {first_line(error)}\n"
            "Download them again. In a git clone, run: git lfs pull"
        ) from error
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"The model {model} cannot be loaded: {first_line(error)}\n"
            "Check the name or path given to --model, and the network."
        ) from error
