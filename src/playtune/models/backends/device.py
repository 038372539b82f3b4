"""Device settings and memory readings, for our trainers and the benchmark's stock trainers."""

import re
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch


def device_arguments(model: Any) -> dict[str, Any]:
    """Return the device, precision and optimizer arguments for TRL's configuration classes."""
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
        # LoRA's optimizer state is too small for an 8-bit optimizer to matter.
        "optim": "adamw_torch",
    }


def compute_dtype(model: Any) -> torch.dtype:
    """Return the dtype to compute in: that of the weights, but 16 bits for fp32 on a GPU."""
    dtype: torch.dtype = model.get_input_embeddings().weight.dtype
    if model.device.type == "cuda" and dtype == torch.float32:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    return dtype


def in_compute_dtype(model: Any) -> torch.autocast:
    dtype = compute_dtype(model)
    return torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32)


def peak_memory(device: torch.device) -> int:
    """Return the process's peak memory in bytes: resident on a CPU, allocated by torch on a GPU.

    vLLM's KV cache is left out. torch counts that cache even while vLLM sleeps, when training can
    use its memory.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() - standby_cache()
    return _resident("VmHWM")


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated() - standby_cache()
    return _resident("VmRSS")


def standby_allocator() -> Any:
    """Return vLLM's memory allocator if an engine was built in standby mode, and otherwise None."""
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
    with suppress(OSError, ValueError):  # A container or a scheduler may set a lower limit.
        left = min(left, int(Path("/sys/fs/cgroup/memory.max").read_text()) - memory_in_use(device))
    return left


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text(errors="replace")
    match = re.search(rf"^{field}:\s*(\d+)", status, re.MULTILINE)
    # Some sandboxes have only `getrusage`, whose peak is inherited from the parent process.
    return 1024 * (int(match[1]) if match else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
