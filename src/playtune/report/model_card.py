"""The README of an exported model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from playtune.config.settings import Settings
from playtune.evaluation.table import final_table
from playtune.runs.terminal import as_text


def model_card(settings: Settings, results: Mapping[str, Any]) -> str:
    """`settings` are the run's as they were asked for, and `results` its part of summary.json."""
    is_published = "/" in settings.model and not Path(settings.model).exists()
    base = [f"base_model: {json.dumps(settings.model)}"] * is_published
    final = results.get("final")
    return "\n".join(
        [
            *("---", "library_name: transformers", "pipeline_tag: text-generation", *base),
            *("tags: [playtune]", "---", "", "# A model trained with playtune", ""),
            "It was trained and evaluated on one game, and may have become worse at anything else.",
            "Prompt it through its chat template. The licence of its base model applies.",
            *("", "## Evaluation", ""),
            _verbatim(final_table(final)) if final else "None: the run played no final games.",
            *("", "The intervals cover new games, but not other training seeds."),
            *("", "## Settings", "", _verbatim(settings.model_dump_json(indent=2)), ""),
        ]
    )


def _verbatim(text: str) -> str:
    """Indented rather than fenced, since no text can close that."""
    return "\n".join(f"    {line}" for line in as_text(text).split("\n"))
