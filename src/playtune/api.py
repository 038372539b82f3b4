"""Training from Python, and what a run has stored."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from playtune.config.recipe import Recipe, load_recipe
from playtune.config.resolve import rewards_as_text
from playtune.games.given import Given
from playtune.models.chat import template_as_trained
from playtune.notebook import framed_report
from playtune.pipeline.launch import launch
from playtune.pipeline.request import make_request
from playtune.pipeline.targets import find_target
from playtune.storage.resume import read_stored, require_config
from playtune.storage.trust import vetting
from playtune.utils.errors import ConfigError, explaining, unknown
from playtune.utils.files import read_lines

if TYPE_CHECKING:
    from pandas import DataFrame

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class RunResult:
    """A run directory. It is read when asked, so it follows a run that goes on."""

    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        """Its summary.json. Empty while the run is going, or after a kill."""
        return read_stored(self.path, "summary.json") or {}

    @property
    def verdict(self) -> str:
        return str(self.summary.get("verdict", "no_evidence"))

    def metrics(self) -> "DataFrame":
        """A row for each step, with its `stage` and a column for each scalar."""
        from pandas import DataFrame

        lines = list(read_lines(self.path / "metrics.jsonl"))
        rows = [{"stage": each["stage"], **each["scalars"]} for each in lines]
        return DataFrame(rows, index=[each["step"] for each in lines]).rename_axis("step")

    def episodes(self, name: str = "final_model") -> "DataFrame":
        """A row for each episode of a file in episodes/, with its last answer as `text`."""
        from pandas import DataFrame

        files = {each.stem: each for each in self.path.glob("episodes/*.jsonl")}
        if name not in files:
            raise unknown("file of episodes", name, files)
        return DataFrame(
            {"text": each["turns"][-1]["text"] if each["turns"] else "", **each}
            for each in read_lines(files[name])
        )

    def load(self) -> tuple[Any, Any]:
        """The model that the verdict is about and its tokenizer, in plain transformers and PEFT."""
        _require_fresh_process("load a model")
        weights = dict(find_target(str(self.path)).weights)
        from peft import PeftConfig, PeftModel
        from transformers import AutoModelForCausalLM, AutoTokenizer

        adapter = weights.get("adapter")
        base = weights.get("model") or PeftConfig.from_pretrained(adapter).base_model_name_or_path
        # As it was trained: 16 bits would round away part of a CPU run's small updates.
        settings = require_config(self.path)["settings"]
        is_fp32 = settings["backend"] == "cpu"
        options = {"dtype": "float32"} if is_fp32 else {"dtype": "auto", "device_map": "auto"}
        model = AutoModelForCausalLM.from_pretrained(base, **options)
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.chat_template = template_as_trained(tokenizer.chat_template, settings["thinking"])
        return model.eval(), tokenizer

    def _repr_html_(self) -> str:
        return framed_report(self.path)


def load_run(path: Location) -> RunResult:
    require_config(run := Path(path).expanduser().absolute())
    return RunResult(run)


def train(
    recipe: Recipe | Location,
    *,
    out: Location | None = None,
    resume: bool = False,
    profile: str = "auto",
    model: Location | None = None,
    adapter: Location | None = None,
    seed: int | None = None,
    steps: int | None = None,
    settings: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> RunResult:
    """Runs a recipe in this process, as the command line does. `settings` has the keys of `--set`.

    Raises `ConfigError` for bad input, and `TrainingStopped` when training cannot work.
    """
    _require_fresh_process("train again")
    name = "recipe"
    if not isinstance(recipe, Recipe):
        name, recipe = Path(recipe).stem, load_recipe(os.fspath(recipe))
    shorthands = {"model": model, "adapter": adapter, "seed": seed, "steps": steps}
    asked = [*(e for e in shorthands.items() if e[1] is not None), *(settings or {}).items()]
    given: Given = {}
    flags = [(key, _storable(key, value, given)) for key, value in asked]
    folder = None if out is None else Path(out).expanduser()
    with explaining(), vetting([folder] if resume else [], trust_code):
        return load_run(launch(make_request(recipe, name, flags, profile, folder, resume, given)))


def _storable(key: str, value: Any, given: Given) -> Any:
    if key.partition(".")[2] == "rewards":
        return rewards_as_text(value, given)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _require_fresh_process(in_order_to: str) -> None:
    if "unsloth" in sys.modules and "playtune.models.backends.gpu" in sys.modules:
        raise ConfigError(
            "This process has loaded a model on the GPU: Unsloth has rewritten its classes, and "
            f"vLLM's engine holds the card. Restart Python to {in_order_to}; load_run opens the "
            "earlier run. run_live gives each run a process of its own."
        )
