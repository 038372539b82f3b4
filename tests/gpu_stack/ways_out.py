"""Programs that end with vLLM's engine asleep, for check_vllm_exit.py: python ways_out.py NAME"""

import gc
import sys
from pathlib import Path

import playtune
from helpers import settings_for
from playtune.diagnostics.bench import processes, runner
from playtune.diagnostics.bench.workloads import WORKLOADS
from playtune.pipeline import attempt


def train():
    settings = {"backend": "gpu", "validation_games": 0, "final_games": 8, "export": False}
    playtune.train("quickstart", out="run", profile="smoke", steps=1, settings=settings)


def finishes():
    """The collector may drop the engine while the caller goes on, long before Python exits."""
    train()
    gc.unfreeze()
    gc.collect()
    print("The caller goes on.")


def wake_fails():
    """The error is not caught, and no later wake could succeed either."""
    usual = attempt.import_stack

    def import_and_fill_the_card(*arguments):
        usual(*arguments)
        import torch
        from vllm.v1.worker.cpu_worker import CPUWorker

        def wake_up(*_, **__):
            raise torch.OutOfMemoryError("CUDA out of memory while waking")

        CPUWorker.wake_up = wake_up

    attempt.import_stack = import_and_fill_the_card
    train()


def bench_worker():
    settings = runner.with_model_at_hand(settings_for(backend="gpu"), Path.cwd())
    job = runner._job(settings, WORKLOADS["matrix"], Path.cwd())
    if processes.apart(settings, Path.cwd(), "ways_out:sleep_as_the_stock_trainer_does", job):
        print("The worker's engine slept.")


def sleep_as_the_stock_trainer_does(job):
    """That trainer has no sampler of playtune's, and handles the engine by itself."""
    from playtune.diagnostics.bench import stock

    engine = stock.load(job.settings)[0].vllm_engine
    engine.sleep(level=1)
    return engine.llm_engine.is_sleeping()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
