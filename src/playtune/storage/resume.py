"""The rules of `--resume`: what it keeps, which changes it refuses, and how steps are added."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from playtune.config.settings import Settings
from playtune.storage.directory import StageStep, checkpoint_folders
from playtune.storage.documents import flat, is_finished, read_config
from playtune.utils.errors import ConfigError
from playtune.utils.files import as_json, read_lines

Flags = Sequence[tuple[str, Any]]

# The message of a stopped run may ask the user to change these settings. None of them changes what
# is learned, apart from rounding and the importance weights that correct for the sampler's
# rounding.
MAY_CHANGE = {
    *("checks", "dead_group_limit", "code_timeout", "token_budget", "prefix_sharing", "sampler"),
    "drafts",
    *("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "export", "export_precision"),
    *("report_to", "max_num_seqs", "unsloth_loss"),
}
if TYPE_CHECKING:
    from playtune.storage.checkpoints import State

_ADDRESS = "game.url"  # A game's server may come back at another address.
_FINAL_RESULTS = ("final", "verdict", "pictures", "export")


def begun_run(run: Path) -> dict[str, Any] | None:
    """Return a run's config.json if it has passed the preflight. Otherwise return None."""
    config = read_config(run)
    has_begun = checkpoint_folders(run) or (run / "metrics.jsonl").exists() or is_finished(run)
    return config if has_begun else None


def with_earlier_flags(config: Mapping[str, Any], flags: Flags) -> Flags:
    """Return the run's stored flags followed by `flags`, so that none has to be typed again."""
    new = new_flags(config, flags)
    return [*((key, value) for key, value in config["flags"] if (key, value) not in new), *new]


def new_flags(config: Mapping[str, Any], flags: Flags) -> Flags:
    """Return `flags` without the reward edits that the run already has, which apply only once."""
    made = [(key, value) for key, value in config["flags"] if key.endswith("rewards")]
    return [flag for flag in flags if flag not in made]


def at_new_address(config: Mapping[str, Any], flags: Flags) -> Mapping[str, Any]:
    """Return the stored configuration, with the address that `flags` give the game's server."""
    if (url := dict(flags).get(_ADDRESS)) is None:
        return config
    settings = config["settings"] | {"game": config["settings"]["game"] | {"url": url}}
    return {**config, "settings": settings, "flags": [*config["flags"], (_ADDRESS, url)]}


def check_unchanged(
    config: Mapping[str, Any],
    settings: Settings,
    fingerprints: Mapping[str, str],
    extendable: Mapping[str, int] | None = None,
) -> list[str]:
    """Describe the allowed changes to a run. Raise ConfigError if any other change was made."""
    allowed, refused = changed_settings(config, settings, extendable)
    refused = refused or [f"{path} has changed" for path in edited_files(config, fingerprints)]
    if refused:
        more = f", and {len(refused) - 5} more" if refused[5:] else ""
        bounds = ", ".join(
            f"{name} to {steps} or more" for name, steps in (extendable or {}).items()
        )
        is_steps = bounds and any(".steps was " in change for change in refused)
        longer = f" Steps can change only for {bounds}." if is_steps else ""
        raise ConfigError(
            "Cannot resume, because settings or files have changed: "
            f"{'; '.join(refused[:5])}{more}. Undo the changes to resume, or start another run "
            f"from a checkpoint of this one, with --adapter DIR --skip-sft.{longer}"
        )
    return allowed


def changed_settings(
    config: Mapping[str, Any], settings: Settings, extendable: Mapping[str, int] | None = None
) -> tuple[list[str], list[str]]:
    """Describe the changed settings in two lists: the allowed changes, and the refused ones."""
    then, now = dict(flat(config["settings"])), flat_settings(settings)
    taken = {f"{name}.steps": steps for name, steps in (extendable or {}).items()}
    allowed: list[str] = []
    refused: list[str] = []
    for key in then | now:
        if then.get(key) != now.get(key):
            change = f"{key} was {_in_words(then.get(key))} and is now {_in_words(now.get(key))}"
            has_steps_left = key in taken and now.get(key, 0) >= taken[key]
            # cpu_precision is not in MAY_CHANGE, because it is part of an ablation's name. It may
            # still change here, since a run may move to another processor.
            is_free = _may_change(key) or key in ("cpu_precision", _ADDRESS)
            (allowed if is_free or has_steps_left else refused).append(change)
    return allowed, refused


def _in_words(value: object) -> str:
    return "unset" if value is None else f"{value!r:.200}"


def edited_files(config: Mapping[str, Any], now: Mapping[str, str]) -> list[str]:
    """Return the files that were edited, added or removed since the run began."""
    # A migration stores None for a hash that cannot be compared.
    then = {name: digest or now.get(name, "") for name, digest in config["fingerprints"].items()}
    # An added module is ignored. Only an edit to another file can add one, and that edit is
    # reported.
    differing = [path for path in files_not_among(now, then) if not _is_added_module(path, then)]
    return differing or files_not_among(then, now)


def _is_added_module(path: str, earlier: Collection[str]) -> bool:
    is_module = path.endswith(".py") or Path(path, "__init__.py").exists()
    return is_module and Path(path).name not in (Path(file).name for file in earlier)


def files_not_among(files: Mapping[str, str], others: Mapping[str, str]) -> list[str]:
    """Return the paths in `files` that have no match in `others`. Both map paths to hashes.

    Files are matched by name and hash, not by path, because a checkout may move.
    """
    known = {(Path(path).name, digest) for path, digest in others.items()}
    return [path for path, digest in files.items() if (Path(path).name, digest) not in known]


def lasting(values: Iterable[Sequence[Any]]) -> list[tuple[str, Any]]:
    """Return only the settings or flags that a resumed run must keep."""
    return [(key, value) for key, value in values if not _may_change(key)]


def _may_change(key: str) -> bool:
    return "game" not in key.split(".") and not MAY_CHANGE.isdisjoint(key.split("."))


def flat_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as config.json would store them, with the keys of `--set`."""
    return dict(flat(json.loads(as_json(settings.model_dump()))))


def extendable_stages(run: Path, config: Mapping[str, Any]) -> dict[str, int]:
    """Return the stages that can be given more steps, each with the steps that it has taken.

    A stage cannot be extended once a later stage has trained.
    """
    stages, taken = config["settings"]["stages"], _steps_taken(run)
    last = max((i for i, stage in enumerate(stages) if taken[stage["name"]]), default=0)
    # An SFT stage cannot be extended, because its traces depend on its number of steps.
    return {
        stage["name"]: taken[stage["name"]] for stage in stages[last:] if stage["kind"] != "sft"
    }


def with_steps_by_stage(flags: Flags, earlier: Flags, extendable: Collection[str]) -> Flags:
    """Replace a new `--steps` flag with one flag for each stage that can still be extended."""
    translated: list[tuple[str, Any]] = []
    for key, value in flags:
        if key == "steps" and extendable and (key, value) not in map(tuple, earlier):
            translated += [(f"{name}.steps", value) for name in extendable]
        else:
            translated.append((key, value))
    return translated


def has_more_steps(config: Mapping[str, Any], settings: Settings) -> bool:
    pairs = zip(config["settings"]["stages"], settings.stages, strict=True)
    return any(now.steps > then["steps"] for then, now in pairs)


def reopened(state: "State", settings: Settings, run: Path) -> "State":
    """Return the state moved back into the first ended stage that was given more steps.

    If there is no such stage, return `state` itself.
    """
    ended = {result["name"]: result for result in state.results.get("stages", ())}
    taken = _steps_taken(run) | Counter({name: result["steps"] for name, result in ended.items()})
    for index, stage in enumerate(settings.stages[: state.stage]):
        planned = ended[stage.name]["planned"] if stage.name in ended else taken[stage.name]
        is_built_on = any(taken[other.name] for other in settings.stages[index + 1 :])
        if stage.steps > planned and not is_built_on:
            later = {other.name for other in settings.stages[index:]}
            results = {
                key: value for key, value in state.results.items() if key not in _FINAL_RESULTS
            }
            if final := state.results.get("final"):
                results["earlier_verdicts"] = final["looks"]
            results["stages"] = [result for name, result in ended.items() if name not in later]
            steps, was_lost = taken[stage.name], ("lost_stage", stage.name)
            here: StageStep | None = {"stage": stage.name, "step": state.steps} if steps else None
            return replace(
                state,
                stage=index,
                stage_step=steps,
                trainer=(state.last_trainer or {"step": steps}) if steps else None,
                last_trainer=None,
                extended_from=ended.get(stage.name, {}).get("rolled_back_to") or here,
                warnings=[
                    warning
                    for warning in state.warnings
                    if (warning["check"], warning["stage"]) != was_lost
                ],
                results=results,
                log_sizes={
                    log: size for log, size in state.log_sizes.items() if "/final_" not in log
                },
            )
    return state


def _steps_taken(run: Path) -> Counter[str]:
    return Counter(line["stage"] for line in read_lines(run / "metrics.jsonl"))
