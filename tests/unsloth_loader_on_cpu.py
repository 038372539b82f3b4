"""Loads, saves and merges through Unsloth's own CPU fallback, into the working directory."""

import os
import sys
from pathlib import Path

os.environ.update(UNSLOTH_DISABLE_STATISTICS="1")

import unsloth  # noqa: F401  (it must come before transformers)

# isort: split
from helpers import settings_for
from playtune.backends.gpu import load_gpu_backend

if __name__ == "__main__":
    settings = settings_for(backend="gpu", sampler="model", adapter=sys.argv[1])
    backend = load_gpu_backend(settings, Path.cwd())
    backend.save_adapter(Path("adapter"))
    backend.export(Path("merged"))
