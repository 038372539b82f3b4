"""The process that loads a model and checks it. It writes each result as soon as it is known.

An error ends the process, since it may have left the GPU or the engine in an unknown state.
"""

import sys
from dataclasses import asdict
from pathlib import Path

from playtune.config.settings import Settings
from playtune.diagnostics.bench.workloads import WORDS
from playtune.diagnostics.doctor.results import Check
from playtune.diagnostics.doctor.runner import BUILD, LESSONS
from playtune.models.backends import import_stack, load_backend
from playtune.utils.exits import own_the_process, status_of
from playtune.utils.files import as_json, write_whole


def work(folder: Path, names: list[str]) -> None:
    settings = Settings.model_validate_json((folder / "settings.json").read_bytes())

    def record(name: str, check: Check) -> None:
        write_whole(folder / f"{name}.json", as_json(asdict(check)))

    if names == [BUILD]:  # Build the model before Unsloth patches its classes.
        import torch

        from playtune.models.random_qwen3 import build_random_model

        texts = [f"{WORDS} {WORDS}", *LESSONS, *LESSONS.values()]
        # A GPU initialises the large model in a second, and Colab has little main memory.
        with torch.device(
            "cuda" if settings.backend == "gpu" and torch.cuda.is_available() else "cpu"
        ):
            build_random_model(folder / "model", texts, settings.model)
        record(BUILD, Check(True, settings.model))
        return
    import_stack(settings, folder)
    from playtune.diagnostics.doctor.checks import ModelChecks

    checks = ModelChecks(load_backend(settings, folder), settings, folder)
    for name in names:
        record(name, checks.run(name))


if __name__ == "__main__":
    own_the_process(lambda: status_of(lambda: work(Path(sys.argv[1]), sys.argv[2:])))
