"""The profiles, which set the model and sizes for each kind of machine, and how one is chosen."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playtune.utils.errors import ConfigError

TINY_MODEL = "tiny-qwen3"
# These models are built locally, with random weights. The large one has the shape of Qwen3-4B, so
# that a benchmark needs no download.
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    TINY_MODEL: {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "tie_word_embeddings": False,
    },
    "random-qwen3-4b": {
        "vocab_size": 151_936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
}

_GPU = {
    "backend": "gpu",
    "model": "unsloth/Qwen3-4B-Instruct-2507",
    "grpo.eval_every": 25,
    "distill.eval_every": 25,
}

PROFILES: dict[str, dict[str, Any]] = {
    "smoke": {
        "backend": "cpu",
        "model": TINY_MODEL,
        "max_answer_tokens": 40,
        "token_budget": 1024,
        "validation_games": 16,
        "final_games": 32,
        "sft.steps": 120,
        "sft.learning_rate": 5e-3,
        "grpo.steps": 4,
        "grpo.learning_rate": 5e-4,
        "grpo.groups": 4,
        "grpo.group_size": 4,
        "distill.steps": 12,
        "distill.learning_rate": 3e-3,
        "distill.groups": 8,
        "distill.batch_size": 8,
    },
    "cpu": {
        "backend": "cpu",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "max_answer_tokens": 64,
        "token_budget": 512,
        "cpu_precision": "auto",
        "validation_games": 64,
        "sft.learning_rate": 1e-3,
        "grpo.learning_rate": 2e-4,
        "distill.learning_rate": 1e-3,
    },
    "t4": {
        **_GPU,
        "sampler": "vllm_or_model",
        "token_budget": 4096,
        "grpo.group_size": 4,
    },
    "l40s": {**_GPU, "token_budget": 16_384, "grpo.groups": 18},
    "a100": {**_GPU, "token_budget": 32_768, "grpo.groups": 36},
}

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_PCI_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    capability: float


def choose_profile() -> tuple[str, str]:
    """Return the profile for this machine, and the reason for choosing it."""
    gpu = find_gpu()
    if gpu is None:
        return "cpu", "no GPU found"
    has_bf16 = gpu.capability >= 8
    if not has_bf16 or gpu.memory_gib < 20:
        profile = "t4"
    else:
        profile = "l40s" if gpu.memory_gib < 70 else "a100"
    return profile, f"found {gpu.name}, {gpu.memory_gib:.0f} GiB"


def visible_device() -> str:
    """Return the ID of the one GPU that a run uses."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()


def visible_devices() -> list[str]:
    """Return the IDs of all visible GPUs, for runs that train in parallel."""
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [device.strip() for device in listed.split(",")]
    try:
        reply = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return ["0"]
    return [str(number) for number in range(max(len(re.findall(b"(?m)^GPU ", reply.stdout)), 1))]


def find_gpu() -> Gpu | None:
    """Return the GPU that a run would use, or None.

    This asks the driver, because importing torch would delay any configuration error.
    """
    visible = visible_device()
    if visible in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=uuid,name,memory.total,compute_cap", "--format=csv,nounits"]
    try:
        reply = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
        cards = [line.split(", ") for line in reply.stdout.splitlines()[1:]]
        # Under a scheduler, the driver may list only the job's GPU, whatever its number is.
        matching = [
            card
            for index, card in enumerate(cards)
            if visible == str(index) or card[0].startswith(visible)
        ]
        _, name, mebibytes, capability = (matching or cards)[0]
        return Gpu(name, float(mebibytes) / 1024, float(capability))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        if not _has_nvidia_card():
            return None
        raise ConfigError(
            f"This machine has an NVIDIA GPU, but nvidia-smi cannot describe it ({error}). Fix the "
            "driver, or name a GPU profile. To run without the GPU, pass --profile cpu."
        ) from error


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
