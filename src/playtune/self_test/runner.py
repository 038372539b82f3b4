"""Builds the tiny model in a temporary folder, and loads a backend on it."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from playtune.backends import import_stack, load_backend
from playtune.config.settings import Settings


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    seen: str


def self_test(
    backend: Literal["cpu", "gpu"], sampler: Literal["vllm", "model", "vllm_or_model"]
) -> Iterator[Check]:
    with tempfile.TemporaryDirectory(prefix="playtune-doctor-") as name:
        folder = Path(name)
        settings = Settings(
            recipe="doctor",
            profile="smoke",
            game_file="",
            game={},
            stages=(),
            backend=backend,
            sampler=sampler,
            model=str(folder / "model"),
            context=512,
            max_answer_tokens=32,
            token_budget=256,
        )
        import_stack(settings, folder)
        from playtune.model.random_qwen3 import build_random_model
        from playtune.self_test.checks import LESSONS, run_checks

        build_random_model(folder / "model", [*LESSONS, *LESSONS.values()])
        yield from run_checks(load_backend(settings, folder), folder)
