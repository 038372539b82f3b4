"""How much of a young adapter's effect survives bf16, in three ways of sampling with it.

A real model takes a few Adam steps on sums. Each way is then emulated in fp32, with its rounding,
and its change of held-out log-probabilities is regressed on the true change.
"""

import argparse
import random
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from transformers import AutoTokenizer

from playtune import load_recipe
from playtune.config.resolve import resolve
from playtune.models.backends.cpu import load_with_lora
from playtune.models.backends.folding import FoldingGains
from playtune.models.prefix_tree.projections import lora_layers


def rounded(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16().float()


def forward(layer: Any, way: str, x: torch.Tensor) -> torch.Tensor:
    weight, change = layer.base_layer.weight.float(), layer.get_delta_weight("default")
    if way == "lora":  # vLLM adds the adapter's output to one that it has rounded already
        return rounded(rounded(x @ weight.T) + rounded(x @ change.T))
    return x @ {"base": weight, "true": weight + change, "fold": rounded(weight + change)}[way].T  # type: ignore[no-any-return]


def main(steps: int) -> None:
    settings = resolve(load_recipe("gsm8k"), "gsm8k", "cpu")
    model, tokenizer = load_with_lora(settings), AutoTokenizer.from_pretrained(settings.model)
    layers, rng = lora_layers(model), random.Random(0)

    def logprobs(seed: int) -> torch.Tensor:
        rng.seed(seed)
        pairs = [(rng.randrange(100), rng.randrange(100)) for _ in range(8)]
        ids = torch.tensor(
            tokenizer.encode(" ".join(f"{a} and {b} make {a + b}." for a, b in pairs))
        )
        table: torch.Tensor = model(ids[None]).logits[0, :-1].log_softmax(dim=-1)
        return table.gather(1, ids[1:, None]).flatten()

    @torch.no_grad()
    def held_out(way: str) -> torch.Tensor:
        for layer in layers:
            layer.forward = partial(forward, layer, way)
        return torch.cat([logprobs(1000 + each) for each in range(16)])

    optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)
    for step in range(steps):
        optimizer.zero_grad()
        torch.autograd.backward(-logprobs(step).mean())
        optimizer.step()
    for layer in layers:
        layer.base_layer.bfloat16()  # as published
    base = held_out("base")
    true = held_out("true") - base
    print(f"After {steps} steps the adapter moves a log-probability by {true.std():.3f} nats.")
    for name, way in (("plain folding", "fold"), ("vLLM's LoRA", "lora"), ("playtune", "fold")):
        with FoldingGains(layers).applied() if name == "playtune" else nullcontext():
            print(f"{name:14} keeps {(held_out(way) - base) @ true / (true @ true):.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    main(parser.parse_args().steps)
