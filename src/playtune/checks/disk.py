"""Estimates the disk space that a run needs, before it begins."""

import shutil
from pathlib import Path
from typing import Any

from playtune.checks.findings import Findings
from playtune.config.settings import GRPO, POOL, SECOND, Distill, Settings
from playtune.models.sizes import count_weights
from playtune.utils.terminal import size

_LOG_BYTES_A_STEP = 50_000
# A checkpoint holds the weights, Adam's two moments, the start, the best weights and the KL
# reference.
_ADAPTERS_IN_A_CHECKPOINT = 6


def check_disk(
    config: Any, settings: Settings, seats: int, folder: Path, findings: Findings
) -> None:
    weights, lora_weights = count_weights(config, settings.lora_rank)
    lora_weights = lora_weights if settings.has_lora else weights
    # A new checkpoint is written before an old one is deleted, so one more must fit.
    extra = max(
        (_other_adapters(stage, seats) for stage in settings.stages if isinstance(stage, GRPO)),
        default=0,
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
            f"The run needs about {size(needed)} of disk, including {size(export)} for the export, "
            f"but {folder} has {size(free)} free. Free some space, or pass another --out, --set "
            "keep_checkpoints=1 or --set export=false.",
        )


def _gold_bytes(stage: Distill, answer_tokens: int) -> int:
    if stage.gold or not stage.gold_weight:
        return 0
    return 8 * stage.top_k * answer_tokens * min(stage.gold_matches, stage.steps * stage.batch_size)


def _other_adapters(stage: GRPO, seats: int) -> int:
    """Count the adapter-sized copies that opponents and the critic add to a checkpoint.

    The count includes their optimizer moments and snapshots.
    """
    pool = stage.pool_size * (POOL in stage.opponents)
    return pool + 6 * (seats - 1) * (SECOND in stage.opponents) + 3 * stage.critic
