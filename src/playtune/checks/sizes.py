"""Whether prompts fit the context, and the run its disk. Neither needs the weights."""

import shutil
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from playtune.checks.findings import Findings
from playtune.config.settings import GRPO, POOL, SECOND, Distill, Settings
from playtune.errors import BadInput
from playtune.games.types import Game, Split
from playtune.model.chat import Chat
from playtune.model.rows import Ids

MOST_MATCHES = 1024
_LOG_BYTES_A_STEP = 50_000
_ADAPTERS_IN_A_CHECKPOINT = 6  # the weights, two moments, start, best and the KL reference


def opening_prompts(
    game: Game, split: Split, count: int, chat: Chat, settings: Settings
) -> list[Ids]:
    prompts = []
    for seed in range(min(count, MOST_MATCHES)):
        for messages in game.match(split, seed).begin().observations.values():
            try:
                prompts.append(chat.prompt_ids(messages))
            except TemplateError as error:
                raise BadInput(
                    f"The model's chat template refuses the game's messages: {error}. "
                    "Change their roles in the game, or pass another --model."
                ) from None
            if (needed := len(prompts[-1]) + settings.max_answer_tokens) > settings.context:
                raise BadInput(
                    f"The prompt of {split} match {seed} needs {len(prompts[-1])} + "
                    f"{settings.max_answer_tokens} tokens with its answer, and context is "
                    f"{settings.context}. Pass --set context={needed} or more, or lower "
                    "max_answer_tokens."
                )
    return prompts


def check_positions(config: Any, longest: int, settings: Settings) -> None:
    limit = getattr(config, "max_position_embeddings", None) or longest
    if longest > limit and settings.backend == "cpu":  # Unsloth stretches the positions
        raise BadInput(
            f"A prompt and its answer need {longest} tokens, and {settings.model} has {limit} "
            "positions. Shorten the prompts, lower max_answer_tokens or choose another --model."
        )


def check_disk(config: Any, settings: Settings, folder: Path, findings: Findings) -> None:
    weights, lora_weights = count_weights(config, settings.lora_rank)
    lora_weights = lora_weights if settings.has_lora else weights
    # A new checkpoint is whole before an old one goes.
    extra = max(
        (_other_adapters(each) for each in settings.stages if isinstance(each, GRPO)), default=0
    )
    copies = (
        (settings.keep_checkpoints + 1) * (_ADAPTERS_IN_A_CHECKPOINT + extra)
        + len(settings.stages)
        + 1
    )
    export = weights * (4 if settings.export_precision == "fp32" else 2) * settings.export
    logs = _LOG_BYTES_A_STEP * sum(stage.steps for stage in settings.stages)
    logs += sum(_gold_bytes(stage, settings.max_answer_tokens) for stage in settings.distillations)
    kept = [*folder.glob("checkpoints/*/*"), *folder.glob("gold/*/*")]
    stored = sum(file.stat().st_size for file in kept)
    needed, free = (
        4 * lora_weights * copies + export + logs - stored,
        shutil.disk_usage(folder).free,
    )
    if needed > free:
        findings.report(
            "disk",
            f"The run needs about {size(needed)} of disk, {size(export)} of it for the export, and "
            f"{folder} has {size(free)} free. Free some, or pass another --out, "
            "--set keep_checkpoints=1 or --set export=false.",
        )


def _gold_bytes(stage: Distill, answer_tokens: int) -> int:
    if stage.gold or not stage.gold_weight:
        return 0
    return 8 * stage.top_k * answer_tokens * min(stage.gold_matches, stage.steps * stage.batch_size)


def _other_adapters(stage: GRPO) -> int:
    """With their moments and snapshots."""
    pool = stage.pool_size * (POOL in stage.opponents)
    return pool + 6 * (SECOND in stage.opponents) + 3 * stage.critic


def count_weights(config: Any, rank: int) -> tuple[int, int]:
    """Of the model and of its adapter, leaving out norms and biases."""
    config = config.get_text_config()
    width, (queries, keys) = config.hidden_size, _attention_widths(config)
    inner = getattr(config, "intermediate_size", None)
    sides = [queries] * 2 + [keys] * 2 + [inner if isinstance(inner, int) else 4 * width] * 3
    tables = config.vocab_size * width * (1 if getattr(config, "tie_word_embeddings", 0) else 2)
    layers = config.num_hidden_layers
    return tables + layers * width * sum(sides), layers * rank * (sum(sides) + width * len(sides))


def count_cache_values(config: Any) -> int:
    """A token's keys and values."""
    config = config.get_text_config()
    return int(2 * config.num_hidden_layers * _attention_widths(config)[1])


def _attention_widths(config: Any) -> tuple[int, int]:
    heads = config.num_attention_heads
    head = getattr(config, "head_dim", None) or config.hidden_size // heads
    return head * heads, head * (getattr(config, "num_key_value_heads", None) or heads)


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
