"""The Python API: train a recipe, and read the results that a run has stored."""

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
    """The results in a run directory.

    The files are read on each access, so a run that is still training shows its latest state.
    """

    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        """Return the run's summary.json. It is empty during training, or if the run was killed."""
        return read_summary(self.path)

    @property
    def verdict(self) -> str:
        return str(self.summary.get("verdict", "no_evidence"))

    def metrics(self) -> "DataFrame":
        """Return a table with a row per step: its `stage`, and a column for each logged scalar."""
        from pandas import DataFrame

        lines = list(read_lines(self.path / "metrics.jsonl"))
        rows = [{"stage": line["stage"], **line["scalars"]} for line in lines]
        return DataFrame(rows, index=[line["step"] for line in lines]).rename_axis("step")

    def episodes(self, name: str = "final_model") -> "DataFrame":
        """Return a file of episodes/ as a table with a row per episode.

        The column `text` holds the episode's last answer.
        """
        from pandas import DataFrame

        files = {file.stem: file for file in self.path.glob("episodes/*.jsonl")}
        if name not in files:
            raise unknown("file of episodes", name, files)
        return DataFrame(
            {"text": episode["turns"][-1]["text"] if episode["turns"] else "", **episode}
            for episode in read_lines(files[name])
        )

    def load(self) -> tuple[Any, Any]:
        """Load the evaluated model and its tokenizer with transformers and PEFT, and return both.

        They have the chat template, end tokens and decoding settings of the final evaluation.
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
    """Run a recipe in this process, as the command line does, and return its result.

    `settings` takes the same keys as `--set`. Bad input raises `ConfigError`, and training that
    cannot work raises `TrainingStopped`.
    """
    _require_fresh_process("train again")
    name = "recipe"
    if not isinstance(recipe, Recipe):
        name, recipe = Path(recipe).stem, load_recipe(os.fspath(recipe))
    shorthands = {"model": model, "adapter": adapter, "seed": seed, "steps": steps}
    overrides = [
        *(pair for pair in shorthands.items() if pair[1] is not None),
        *(settings or {}).items(),
    ]
    given: Given = {}
    flags = [(key, _storable(key, value, given)) for key, value in overrides]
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
            "This process has already loaded a model on the GPU. Unsloth has patched the model's "
            f"classes, and vLLM holds the GPU's memory. Restart Python to {in_order_to}, and open "
            "the earlier run with load_run. To avoid restarts, use run_live, which starts a new "
            "process for each run."
        )
