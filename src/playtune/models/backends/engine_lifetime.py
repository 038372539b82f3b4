"""Keeps vLLM's engine alive until the process ends, so that no memory is released twice.

When the engine sleeps, it unmaps its KV cache from the GPU. vLLM's clean-up unmaps the cache again,
and the driver reports that as an error. vLLM starts the clean-up at three points: when the engine
is garbage-collected, when Python exits, and when Python then drops its last objects.

Waking the engine first would not be enough. Waking needs nearly all of the GPU's memory, and a
failed attempt leaves the cache half mapped. So playtune never releases the cache, and the driver
takes it back when the process ends.
"""

import ctypes
from typing import Any

from playtune.models.backends.device import standby_allocator
from playtune.models.backends.upstream import require


def keep_until_exit(engine: Any) -> None:
    """Stop vLLM from releasing the engine's memory. Call this before the engine first sleeps.

    An engine that is not in standby mode is left unchanged.
    """
    if not engine.llm_engine.vllm_config.model_config.enable_sleep_mode:
        return
    executor = getattr(engine.llm_engine, "model_executor", None)
    pools = getattr(allocator := standby_allocator(), "allocator_and_pools", {})
    require(
        hasattr(executor, "shutdown") and pools,
        "vllm",
        "an engine in standby runs in this process, and its allocator holds its pools of memory",
    )
    # The rest of vLLM's shutdown, which closes its process group, still runs.
    engine.llm_engine.model_executor.shutdown = lambda: None
    # Python would drop a reference held by a module as it exits, but it never drops this one.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, allocator, *pools.values())))
