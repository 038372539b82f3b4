"""The self-test's reference: plain transformers and PEFT, row by row, in fp32 on the CPU."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel


def write_reference(folder: Path) -> None:
    rows = torch.load(folder / "rows.pt")

    def load(name: str) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder / name, dtype=torch.float32)

    def logprobs(model: Any) -> list[torch.Tensor]:
        return [
            model(torch.tensor([prompt + answer]))
            .logits[0, len(prompt) - 1 : -1]
            .log_softmax(dim=-1)[range(len(answer)), answer]
            for prompt, answer, _ in rows
        ]

    adapted = PeftModel.from_pretrained(load("model"), folder / "adapter", is_trainable=True)
    expected = logprobs(adapted)
    losses = [-row[2] * each.sum() for row, each in zip(rows, expected, strict=True)]
    torch.stack(losses).sum().backward()
    named = sorted(adapted.named_parameters(), key=lambda item: item[0])

    @torch.no_grad()
    def gap(name: str) -> float:
        return float((torch.cat(logprobs(load(name))) - torch.cat(expected)).abs().mean())

    results = {
        "gradient": torch.cat([each.grad.flatten() for _, each in named if each.requires_grad]),
        "merged_gap": gap("merged"),
        "base_gap": gap("model"),
    }
    torch.save(results, folder / "plain.pt")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    write_reference(Path(sys.argv[1]))
