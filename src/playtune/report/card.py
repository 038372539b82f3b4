"""Writes an export's model card, which says how to use the model and what was measured."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from playtune.config.settings import SECOND, Settings
from playtune.evaluation.table import describe_export, final_table
from playtune.games import tools
from playtune.games.types import Messages
from playtune.report.public import public_settings
from playtune.storage.directory import Selection
from playtune.utils.secrets import HIDDEN, without_secrets
from playtune.utils.terminal import as_text

Start = tuple[str | None, str | None]
"""A conversation's system prompt, and the schemas of its tools."""

_FEW = 4
_WITH_OLLAMA = (
    "Run `ollama create NAME -f Modelfile` in this folder. The Modelfile asks for the decoding "
    "that the model was evaluated with. The figures below were measured before the conversion."
)
_SNIPPET = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # this folder, or the model's name on the hub
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
messages = [
{system}    {{"role": "user", "content": "Put your prompt here."}},
]
{tools}inputs = tokenizer.apply_chat_template(
    messages, {argument}add_generation_prompt=True, return_tensors="pt"
).to(model.device)
answer = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :].tolist()
if answer[-1] in model.generation_config.eos_token_id:
    answer.pop()
print(tokenizer.decode(answer))
```"""


def model_card(
    settings: Settings,
    results: Mapping[str, Any],
    selection: Selection,
    prompts: Sequence[Messages],
    is_gguf: bool = False,
) -> str:
    """Return the model card as Markdown.

    `results` is the run's part of summary.json. `prompts` are some of the prompts that the model
    was evaluated on.
    """
    shown = public_settings(settings.model_dump())
    header = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [playtune]"]
    header += [f"base_model: {json.dumps(shown['model'])}"] * ("/" in shown["model"])
    last = [stage for stage in settings.stages if stage.steps][-1:]
    has_seats = any(SECOND in getattr(stage, "opponents", ()) for stage in last)
    whose = (
        f"This is the final adapter of seat {selection.seat}. Each seat has its own adapter, and "
        "the adapters were evaluated together."
    )
    starts = _shared_starts(prompts)
    paragraphs = [
        "\n".join(["---", *header, "---"]),
        "# A model trained with playtune",
        "This model was trained and evaluated on one game, and may have become worse at other "
        "tasks. The licence of its base model applies.",
        *[whose] * (has_seats and not selection.stage),
        "## How to use it",
        *([_WITH_OLLAMA] if is_gguf else _with_transformers(settings, starts)),
        *_system_prompts(starts),
        *("## Evaluation", *_evaluation(settings, results, selection)),
        *("## Settings", _verbatim(json.dumps(shown, indent=2))),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _with_transformers(settings: Settings, starts: Sequence[Start]) -> list[str]:
    temperature = settings.eval_temperature
    decoding = f"samples at a temperature of {temperature:g}" if temperature else "is greedy"
    system, schemas = starts[0] if starts else (None, None)
    system_line = f'    {{"role": "system", "content": {as_text(repr(system))}}},\n'
    return [
        "The chat template and `generation_config.json` hold the settings that the model was "
        f"evaluated with, so you need not pass them. Decoding {decoding}, and stops after at most "
        f"{settings.max_answer_tokens} tokens. With a server such as vLLM, ask for "
        f"`temperature={temperature:g}`.",
        _SNIPPET.format(
            system=system_line if system else "",
            tools=f"tools = {as_text(repr(json.loads(schemas)))}\n" if schemas else "",
            argument="tools=tools, " if schemas else "",
        ),
    ]


def _system_prompts(starts: Sequence[Start]) -> list[str]:
    paragraphs: list[str] = []
    for text in dict.fromkeys(system for system, _ in starts if system):
        which = (
            "Other evaluation games used this"
            if paragraphs
            else "The model was evaluated with this"
        )
        paragraphs += [f"{which} system prompt:", _verbatim(text)]
        if without_secrets(text) != text:
            paragraphs.append(
                f"Text that looks like a secret key is shown as `{HIDDEN}`. Restore it before use."
            )
    return paragraphs


def _shared_starts(prompts: Sequence[Messages]) -> list[Start]:
    """Return the most common system prompts, each with its tools.

    If there are many conversations, a system prompt that occurs only once is left out, because it
    is part of a data row.
    """
    openings = {repr(messages[:2]): messages[0] for messages in prompts}.values()
    counts = Counter(
        (first["content"] if first["role"] == "system" else None, first.get(tools.TOOLS))
        for first in openings
    )
    commonest = counts.most_common(_FEW)
    return [start for start, count in commonest if count > 1 or len(openings) <= _FEW]


def _evaluation(settings: Settings, results: Mapping[str, Any], selection: Selection) -> list[str]:
    if selection.stage:
        return [f"None: this is {selection.name}, and the verdict is about the final adapter."]
    if not (final := results.get("final")):
        return ["None: the run played no final games."]
    paragraphs = [
        _verbatim(final_table(final)),
        "The intervals cover new games, but not other training seeds.",
    ]
    export = results.get("export") or {}
    if not settings.is_4bit and not export.get("answers", {}).get("different"):
        return paragraphs
    why = (
        "was trained and evaluated in 4 bits, but this export uses the unquantised base weights"
        if settings.is_4bit
        else "gives some answers that this export does not repeat"
    )
    measured = export.get("final")
    return [
        f"**This export is not exactly the model that was evaluated.** That model {why}.",
        _verbatim(describe_export(measured)) if measured else "The export was not evaluated.",
        "The verdict is about the model that the run evaluated:",
        *paragraphs,
    ]


def _verbatim(text: str) -> str:
    """Format text as an indented code block. Unlike a fence, no text can close such a block."""
    return "\n".join(f"    {line}" for line in as_text(text).split("\n"))
