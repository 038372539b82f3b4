"""What depends on the device alone, for our trainers and for the benchmark's stock ones."""

import re
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch


def device_arguments(model: Any) -> dict[str, Any]:
    """Device, precision and optimizer, for TRL's configuration classes."""
    if model.device.type == "cpu":
        return {
            "use_cpu": True,
            "bf16": False,
            "optim": "adamw_torch_fused",
            "gradient_checkpointing": False,
        }
    dtype = compute_dtype(model)
    return {
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "optim": "adamw_torch",  # LoRA's state is too small for 8 bits to matter
    }


def compute_dtype(model: Any) -> torch.dtype:
    """That of the weights, except that a card computes in 16 bits on weights of 32."""
    dtype: torch.dtype = model.get_input_embeddings().weight.dtype
    if model.device.type == "cuda" and dtype == torch.float32:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    return dtype


def in_compute_dtype(model: Any) -> torch.autocast:
    dtype = compute_dtype(model)
    return torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32)


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began: resident on a CPU, and allocated by torch on a GPU.

    vLLM's cache is left out. torch counts it even while it sleeps, and training has its room.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() - standby_cache()
    return _resident("VmHWM")


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated() - standby_cache()
    return _resident("VmRSS")


def standby_allocator() -> Any:
    """vLLM's, if an engine has been built in standby mode."""
    module = sys.modules.get("vllm.device_allocator.cumem")
    return module and module.CuMemAllocator.instance


def standby_cache() -> int:
    blocks = allocator.pointer_to_data.values() if (allocator := standby_allocator()) else ()
    return sum(block.handle[1] for block in blocks if block.tag == "kv_cache")


def memory_left(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached
    left: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container or a scheduler may allow less
        left = min(left, int(Path("/sys/fs/cgroup/memory.max").read_text()) - memory_in_use(device))
    return left


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text(errors="replace")
    found = re.search(rf"^{field}:\s*(\d+)", status, re.MULTILINE)
    # Some sandboxes have only `getrusage`, whose peak is inherited from the parent process.
    return 1024 * (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
