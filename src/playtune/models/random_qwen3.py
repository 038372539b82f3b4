"""Builds a Qwen3 with random weights and a tokenizer for it, so that no download is needed."""

from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from playtune.config.profiles import RANDOM_MODELS, TINY_MODEL
from playtune.models.templates import END_OF_THINKING, THINK

_PAD, _START, _END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_THINKING_SWITCH = (
    "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


def build_random_model(
    folder: Path, texts: Iterable[str], name: str = TINY_MODEL, thinks: bool = False
) -> None:
    """Save a random model and its tokenizer in `folder`.

    The tokenizer is trained on `texts`, but it is byte-level, so it can encode any text.
    """
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=[_PAD, _START, _END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe, pad_token=_PAD, eos_token=_END, chat_template=_CHATML
    )
    if thinks:
        tokenizer.add_tokens([THINK, END_OF_THINKING])
        tokenizer.chat_template += _THINKING_SWITCH
    config = Qwen3Config(
        **{"vocab_size": len(tokenizer), **RANDOM_MODELS[name]},
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if name == TINY_MODEL:
            model = AutoModelForCausalLM.from_config(config)
            # LoRA trains neither the embeddings nor the head. At their usual scale, no token could
            # ever become likely.
            torch.nn.init.normal_(model.get_input_embeddings().weight, std=1.0)
            torch.nn.init.normal_(model.get_output_embeddings().weight, std=0.2)
        else:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
