"""Loads an export as its user would: with plain transformers, from its folder alone.

This file imports nothing from playtune. On a GPU it runs as a script in a separate process, which
Unsloth has not patched. It then answers one JSON request for each line of its input.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Hide these from transformers, since importing one that was built for another torch fails.
if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["torchaudio", "torchcodec", "torchvision"]))  # type: ignore[arg-type]

import torch
import transformers
from peft import PeftModel

Example = tuple[list[int], list[int]]
"""The token ids of a prompt and of its answer."""


class Reloaded:
    """Answers requests about an export.

    Each public method is one kind of request. Its arguments and its result are plain JSON values.
    """

    def __init__(self) -> None:
        self._served: tuple[Any, Any] | None = None

    def respond(self, request: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Run a request. Return its `result`, or its `failure` and whether the export is broken."""
        try:
            return {"result": getattr(self, request)(**arguments)}
        except Exception as error:
            cause = error.__cause__ if isinstance(error, _Broken) else error
            text = f"{type(cause).__name__}: {cause}".partition("\n")[0]
            return {"failure": text, "broken": cause is not error and "memory" not in text.lower()}

    def distances(
        self, merged: str, base: str, adapters: dict[str, str], examples: list[Example], device: str
    ) -> dict[str, float]:
        """Measure how far each model's predictions are from those of the adapter called `final`.

        A distance is the mean total variation between next-token probabilities.
        """
        with _blaming_the_export():
            model = _load(merged)
        probs = {"merged": _probs(model, examples, device)}
        del model
        model = _load(base)
        probs["base"] = _probs(model, examples, device)
        for name, folder in adapters.items():
            if not Path(folder, "adapter_config.json").exists():  # This is a full fine-tune.
                probs[name] = _probs(_load(folder), examples, device)
                continue
            adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
            probs[name] = _probs(adapted, examples, device)
            model = adapted.unload()
            vars(model).pop("peft_config", None)
        final = probs.pop("final")
        return {
            name: float((table - final).abs().sum(-1).mean() / 2) for name, table in probs.items()
        }

    def repeat(
        self, merged: str, device: str, messages: Any, tools: Any, judged: list[int], greedy: bool
    ) -> dict[str, Any]:
        """Generate an answer to one conversation, and compare it with the `judged` answer.

        The result's `lead` is measured where the two answers first differ. It is the export's logit
        for its own token, minus its logit for the judged token. `greedy` forces greedy decoding on
        an export that is configured to sample.
        """
        model, tokenizer = self._serve(merged, device)
        inputs = tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, return_tensors="pt"
        ).to(model.device)
        override = {"do_sample": False, "temperature": 1.0, "top_k": None} if greedy else {}
        output = model.generate(
            **inputs, **override, return_dict_in_generate=True, output_logits=True
        )
        prompt = inputs["input_ids"][0].tolist()
        answer = output.sequences[0, len(prompt) :].tolist()
        leads = (
            float(logits[0, token] - logits[0, judged_token])
            for token, judged_token, logits in zip(answer, judged, output.logits, strict=False)
            if token != judged_token
        )
        return {"prompt": prompt, "answer": answer, "lead": next(leads, None)}

    def generate(
        self, merged: str, device: str, prompts: list[list[int]], seed: int
    ) -> list[list[int]]:
        """Generate answers to a batch of prompts. An answer that ends early is padded."""
        model, _ = self._serve(merged, device)
        longest, pad = max(map(len, prompts)), model.generation_config.pad_token_id
        ids = [[pad] * (longest - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        torch.manual_seed(seed)
        output = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
        )
        return list(output[:, longest:].tolist())

    def _serve(self, merged: str, device: str) -> tuple[Any, Any]:
        # Layers that do not fit on the GPU beside the run's own model stay in main memory.
        placement = {} if device == "cpu" else {"device_map": "auto"}
        if not self._served:
            with _blaming_the_export():
                tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
            self._served = _load(merged, **placement), tokenizer
        return self._served


class _Broken(Exception):
    pass


@contextmanager
def _blaming_the_export() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Broken from error


def probabilities(model: str, examples: list[Example]) -> torch.Tensor:
    """Return the model's next-token probabilities at each position of the answers."""
    transformers.logging.disable_progress_bar()
    return _probs(_load(model), examples, "cpu")


def _load(name: str, **placement: str) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, output_loading_info=True, **placement
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {missing[0]}")
    return model


@torch.no_grad()
def _probs(model: Any, examples: list[Example], device: str) -> torch.Tensor:
    """Return the next-token probabilities at each position of the answers.

    The arithmetic is fp32, so the only rounding is that of the stored weights. Modules are
    converted to fp32 one at a time, to save memory.
    """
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
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keep libraries' output out of the replies.
    transformers.logging.disable_progress_bar()
    reloaded = Reloaded()
    for line in sys.stdin:
        print(json.dumps(reloaded.respond(*json.loads(line))), file=replies, flush=True)
