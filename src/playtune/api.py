"""Training from Python, and what a run has stored."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from playtune.config.recipe import Recipe, load_recipe
from playtune.evaluation.stored import judged_prompts
from playtune.games.given import Given, as_text
from playtune.games.reward_specs import parse_rewards
from playtune.games.tools import described_in
from playtune.notebook import framed_report
from playtune.pipeline.launch import launch
from playtune.pipeline.request import make_request
from playtune.pipeline.targets import find_target, settings_to_play, stored_settings
from playtune.storage.documents import read_summary, require_config
from playtune.storage.trust import guarding_run_code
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
        return read_summary(self.path)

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
        """Return the model that the verdict is about and its tokenizer, in transformers and PEFT.

        They have the template, the end tokens and the decoding that the model was judged with.
        """
        _require_fresh_process("load a model")
        run = stored_settings(self.path)
        settings = settings_to_play(find_target(str(self.path)), run, run.profile)
        from playtune.models.serving import load_as_judged

        has_tools = any(map(described_in, judged_prompts(self.path)))
        return load_as_judged(settings, has_tools)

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
    with explaining(), guarding_run_code([folder] if resume else [], trust_code):
        return load_run(launch(make_request(recipe, name, flags, profile, folder, resume, given)))


def _storable(key: str, value: Any, given: Given) -> Any:
    if (key.partition(".")[2] == "rewards" or key == "score_rewards") and value is not None:
        return list(map(str, parse_rewards(value, given)))
    if key.partition(".")[2] == "traces" and value is not None:
        return as_text(given, value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _require_fresh_process(in_order_to: str) -> None:
    if "unsloth" in sys.modules and "playtune.models.backends.gpu" in sys.modules:
        raise ConfigError(
            "This process has loaded a model on the GPU: Unsloth has rewritten its classes, and "
            f"vLLM's engine holds the card. Restart Python to {in_order_to}; load_run opens the "
            "earlier run. run_live gives each run a process of its own."
        )
