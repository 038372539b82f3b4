"""What an adapter on disk says about the run that can go on from it."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from playtune.config.settings import Settings
from playtune.errors import BadInput


def adapter_settings(settings: Settings, asked: Collection[str]) -> dict[str, Any]:
    """Its model and its shape. Of these, only the model may be `asked` for differently."""
    folder = Path(str(settings.adapter))
    try:
        config = _read(folder / "adapter_config.json")
        shape = {"lora_rank": config["r"], "lora_alpha": config["lora_alpha"]}
        model = {} if "model" in asked else {"model": config["base_model_name_or_path"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        inside = ", ".join(map(str, sorted(folder.glob("adapters/*"))))
        fix = f"Pass one of {inside}." if inside else "Pass a folder such as RUN/adapters/sft."
        raise BadInput(f"{folder} has no readable adapter_config.json of LoRA. {fix}") from error
    if config.get("use_rslora") or config.get("alpha_pattern"):
        raise BadInput(
            f"{folder} is not scaled as plain LoRA. Merge it, and pass the result to --model."
        )
    for key, value in shape.items():
        if key in asked and getattr(settings, key) != value:
            raise BadInput(f"{folder} was trained with {key}={value}. Leave that setting out.")
    return shape | model


def is_missing_folder(name: str) -> bool:
    """Rather than the name of a model on a hub."""
    path = Path(name).expanduser()
    return not path.is_dir() and (path.exists() or name.startswith((".", "/", "~", "runs/")))


def adapter_warning(settings: Settings) -> str | None:
    """An adapter from another profile has learned other prompts, and would seem to play badly."""
    try:
        run = Path(str(settings.adapter)).resolve().parents[1]
        trained = _read(run / "config.json")["settings"]
        if trained["game"] == json.loads(json.dumps(settings.game)):
            return None
        return (
            f"Warning: it was trained under the profile {trained['profile']} with the game options "
            f"{trained['game']}, and this run has {settings.game}."
        )
    except (OSError, ValueError, LookupError, TypeError):
        return None  # it is not from a run directory


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))
