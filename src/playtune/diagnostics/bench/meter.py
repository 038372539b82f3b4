"""Measures a trainer through callbacks, in the same way for playtune and the stock trainer."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import TrainerCallback

from playtune.diagnostics.bench.results import BenchJob, Measurement
from playtune.diagnostics.bench.workloads import reward_of
from playtune.models.backends.device import memory_in_use, peak_memory
from playtune.models.prefix_tree.projections import lora_layers, product


class Meter(TrainerCallback):  # type: ignore[misc]
    def __init__(self, job: BenchJob, model: Any) -> None:
        self._job, self._model = job, model
        self._timing = False
        self._began = 0.0
        self._loaded = 0
        self._seconds: list[float] = []
        self._generated = self._distinct = self._forward = self._backward = 0

    def reward(
        self, completions: Any, completion_ids: Sequence[Sequence[int]], **others: Any
    ) -> list[float]:
        """Score and count the answers. This has TRL's signature, so both trainers can call it."""
        answers = completion_ids
        if "episodes" in others:  # These leave out the user's replies in a conversation.
            answers = [[t for turn in e.turns for t in turn.answer_ids] for e in others["episodes"]]
        if self._timing:
            size = self._job.workload.group_size
            self._generated += sum(map(len, answers))
            self._distinct += len({(i // size, *ids) for i, ids in enumerate(answers)})
        return [reward_of(ids) for ids in answers]

    def measure(self, trainer: Any) -> Measurement:
        device, embeddings = self._model.device, self._model.get_input_embeddings()
        embeddings.register_forward_pre_hook(self._count_tokens)
        trainer.add_callback(self)
        trainer.train()
        steps, peak = len(self._seconds), peak_memory(device)
        return Measurement(
            seconds=self._seconds,
            # On a GPU, subtract the weights and the engine, which would hide a step's own memory.
            peak_bytes=peak - self._loaded if device.type == "cuda" else peak,
            working_bytes=peak - self._loaded,
            tokens_generated=self._generated / steps,
            distinct_answers=self._distinct / steps,
            tokens_computed=self._forward / steps,
            matmul_flops=self._matmul_flops() / steps,
            machine_flops_per_sec=_matmul_rate(device, embeddings.weight.dtype),
            device=_describe(device),
        )

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self._job.warm_up_steps:
            self._timing, self._loaded = True, memory_in_use(self._model.device)
            if self._model.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
        self._began = now(self._model.device)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._timing:
            self._seconds.append(now(self._model.device) - self._began)

    def _count_tokens(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if self._timing:
            self._forward += inputs[0].numel()
            self._backward += inputs[0].numel() if torch.is_grad_enabled() else 0

    def _matmul_flops(self) -> float:
        """Count the FLOPs of the products with frozen weights.

        Attention, LoRA and recomputation are left out, so they count as overhead.
        """
        body = sum(layer.in_features * layer.out_features for layer in lora_layers(self._model))
        head = self._model.get_output_embeddings().weight.numel()
        # Each position passes through the head three times: to sample, to score and to
        # backpropagate. An answer's first position is left out, since a group may share it.
        positions = self._generated - len(self._seconds) * self._job.workload.rollouts
        return float(2 * body * (self._forward + self._backward) + 2 * head * 3 * positions)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the machine's best FLOP/s on large square matrix products.

    Both torch and oneDNN are tried, each with both memory layouts.
    """

    def seconds(size: int, repeats: int) -> list[float]:
        square = torch.randn(size, size, device=device, dtype=dtype)
        times, ways = [], list[Callable[..., object]]([torch.mm, product])
        for multiply, other in itertools.product(ways, (square, square.T) * repeats):
            began = now(device)
            multiply(square, other)
            times.append(now(device) - began)
        return times

    size = 1536 if device.type == "cpu" else 8192
    # The machine is slow, as with bf16 on a CPU that lacks bf16 instructions.
    if sum(seconds(256, repeats=1)) > 0.02:
        size = 256
    return 2 * size**3 / min(seconds(size, repeats=5))


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities()["cpu_name"]
    return f"{name}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
