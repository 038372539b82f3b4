"""Gives a model the chat template, end tokens and decoding settings that it was evaluated with."""

import json
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig

from playtune.config.chat_template import TEMPLATE_FILE, TOKENIZER_FILE
from playtune.config.settings import ModelSpec
from playtune.models.chat import Chat
from playtune.models.published import load_chat, load_weights
from playtune.utils.secrets import without_secrets


def judged_decoding(chat: Chat, spec: ModelSpec) -> Any:
    """Return the evaluation's `GenerationConfig`, with none of the base model's defaults."""
    temperature, tokenizer = spec.eval_temperature, chat.tokenizer
    # Without top_k=0, transformers would sample from only the 50 likeliest tokens.
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    stops = sorted(chat.stop_ids)
    return GenerationConfig(
        do_sample=bool(temperature),
        repetition_penalty=1.0,
        max_new_tokens=spec.max_answer_tokens,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stops,
        pad_token_id=stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        **sampling,
    )


def load_as_judged(spec: ModelSpec, has_tools: bool) -> tuple[Any, Any]:
    """Load `spec.model` and its adapter with plain transformers and PEFT."""
    chat, _ = load_chat(spec)
    # The adapter is not merged, so rounding cannot erase a small change to the weights.
    options = {"dtype": "float32"} if spec.backend == "cpu" else {"device_map": "auto"}
    model = load_weights(spec.model, **options)
    model.generation_config = judged_decoding(chat, spec)
    chat.tokenizer.chat_template = chat.served_template(has_tools)
    model = PeftModel.from_pretrained(model, spec.adapter) if spec.adapter else model
    return model.eval(), chat.tokenizer


def write_serving_files(folder: Path, chat: Chat, spec: ModelSpec, has_tools: bool) -> None:
    judged_decoding(chat, spec).save_pretrained(folder)
    write_template(folder, chat.served_template(has_tools))
    for file in (folder / "config.json", folder / TOKENIZER_FILE):
        _drop_private_entries(file)


def _drop_private_entries(file: Path) -> None:
    """Remove local paths and secrets from a JSON configuration file.

    Libraries record paths in these files, and an export inherits those of its base model.
    """

    def is_private(value: Any) -> bool:
        is_text = isinstance(value, str)
        return is_text and (value.startswith(("/", "~/")) or without_secrets(value) != value)

    entries = json.loads(file.read_text(encoding="utf-8"))
    kept = {key: value for key, value in entries.items() if not is_private(value)}
    file.write_text(json.dumps(kept, indent=2) + "\n", encoding="utf-8")


def write_template(folder: Path, template: str) -> None:
    """Make `template` the only chat template in `folder`.

    Named templates are deleted, because transformers would prefer one of them for tool use.
    """
    for named in folder.glob("additional_chat_templates/*.jinja"):
        named.unlink()
    (folder / TEMPLATE_FILE).write_text(template, encoding="utf-8")
