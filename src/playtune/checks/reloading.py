"""Loads an export with plain transformers, and measures how far it is from the adapter.

It imports nothing of playtune: on a GPU it runs as a script, away from Unsloth's patches.
"""

import json
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # transformers would import these, and one built for another torch fails
    sys.modules.update(dict.fromkeys(["torchaudio", "torchcodec", "torchvision"]))  # type: ignore[arg-type]

import torch
import transformers
from peft import PeftModel

Example = tuple[list[int], list[int]]


def distances(
    merged: str, base: str, adapters: dict[str, str], examples: list[Example], device: str
) -> dict[str, Any]:
    """From the adapter called `final`, as the mean total variation of next-token probabilities.

    An export that does not load gives `broken`, and any other failure `unverified`.
    """
    probs, blame = {}, "broken"
    try:
        transformers.AutoTokenizer.from_pretrained(merged)
        model = _load(merged)
        blame = "unverified"
        probs["merged"] = _probs(model, examples, device)
        del model
        model = _load(base)
        probs["base"] = _probs(model, examples, device)
        for name, folder in adapters.items():
            if not Path(folder, "adapter_config.json").exists():  # it was trained in full
                probs[name] = _probs(_load(folder), examples, device)
                continue
            adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
            probs[name] = _probs(adapted, examples, device)
            model = adapted.unload()
            vars(model).pop("peft_config", None)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        return {"unverified" if "memory" in cause.lower() else blame: cause}
    final = probs.pop("final")
    return {name: float((own - final).abs().sum(-1).mean() / 2) for name, own in probs.items()}


def probabilities(model: str, examples: list[Example]) -> torch.Tensor:
    """Of each token, at each place of the answers."""
    transformers.logging.disable_progress_bar()
    return _probs(_load(model), examples, "cpu")


def _load(name: str) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype="auto", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {missing[0]}")
    return model


@torch.no_grad()
def _probs(model: Any, examples: list[Example], device: str) -> torch.Tensor:
    """In fp32, so that only the weights are rounded, and one module at a time, to save memory."""
    stored: dict[Any, torch.Tensor] = {}

    def widen(module: Any, _: Any) -> None:
        for weight in module.parameters(recurse=False):
            stored[weight] = weight.data
            weight.data = weight.data.to(device, torch.float32)

    def put_back(module: Any, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = stored.pop(weight)

    hooks = [module.register_forward_pre_hook(widen) for module in model.modules()]
    hooks += [module.register_forward_hook(put_back) for module in model.modules()]
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    tables = []
    for prompt, answer in examples:
        ids = torch.tensor([[*prompt, *answer[:-1]]], device=device)
        logits = model(input_ids=ids, logits_to_keep=len(answer), use_cache=False).logits
        tables.append(logits[0].softmax(dim=-1).cpu())
    for hook in hooks:
        hook.remove()
    return torch.cat(tables)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    job = Path(sys.argv[1])
    job.write_text(json.dumps(distances(**json.loads(job.read_text()))))
