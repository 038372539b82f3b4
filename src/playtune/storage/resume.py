"""What `--resume` takes from the earlier attempt, what it refuses to change, and more steps."""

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

# What a stop may ask the user to change. None alters what is learned, beyond rounding
# and the importance weights that correct for a sampler's.
MAY_CHANGE = {
    *("checks", "dead_group_limit", "code_timeout", "token_budget", "prefix_sharing", "sampler"),
    *("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "export", "export_precision"),
    *("report_to", "max_num_seqs", "unsloth_loss"),
}
if TYPE_CHECKING:
    from playtune.storage.checkpoints import State

_OF_THE_END = ("final", "verdict", "pictures", "export")


def begun_run(run: Path) -> dict[str, Any] | None:
    """Its config.json, if it got past the preflight. Before that, anything may be mended."""
    config = read_config(run)
    has_begun = checkpoint_folders(run) or (run / "metrics.jsonl").exists() or is_finished(run)
    return config if has_begun else None


def with_earlier_flags(config: Mapping[str, Any], flags: Flags) -> Flags:
    """Return the run's flags and then these, so that none has to be typed again."""
    new = new_flags(config, flags)
    return [*((key, value) for key, value in config["flags"] if (key, value) not in new), *new]


def new_flags(config: Mapping[str, Any], flags: Flags) -> Flags:
    """Leave out the edits of rewards that the run has had, which cannot be made twice."""
    made = [(key, value) for key, value in config["flags"] if key.endswith("rewards")]
    return [flag for flag in flags if flag not in made]


def check_unchanged(
    config: Mapping[str, Any],
    settings: Settings,
    fingerprints: Mapping[str, str],
    extendable: Mapping[str, int] | None = None,
) -> list[str]:
    """Returns the changes that are allowed, in words."""
    allowed, refused = changed_settings(config, settings, extendable)
    refused = refused or [f"{path} has changed" for path in edited_files(config, fingerprints)]
    if refused:
        more = f", and {len(refused) - 5} more" if refused[5:] else ""
        bounds = ", ".join(
            f"{name} to {steps} or more" for name, steps in (extendable or {}).items()
        )
        is_steps = bounds and any(".steps was " in each for each in refused)
        longer = f" Steps can change only for {bounds}." if is_steps else ""
        raise ConfigError(
            "Cannot resume, because settings or files have changed: "
            f"{'; '.join(refused[:5])}{more}. Restore that to resume, or start another run from a "
            f"checkpoint of this one, with --adapter DIR --skip-sft.{longer}"
        )
    return allowed


def changed_settings(
    config: Mapping[str, Any], settings: Settings, extendable: Mapping[str, int] | None = None
) -> tuple[list[str], list[str]]:
    """In words: those that may change, and those that may not."""
    then, now = dict(flat(config["settings"])), flat_settings(settings)
    taken = {f"{name}.steps": steps for name, steps in (extendable or {}).items()}
    allowed: list[str] = []
    refused: list[str] = []
    for key in then | now:
        if then.get(key) != now.get(key):
            change = f"{key} was {then.get(key)!r:.200} and is now {now.get(key)!r:.200}"
            has_steps_left = key in taken and now.get(key, 0) >= taken[key]
            # The precision is part of an ablation's name, but a run may move to another processor.
            is_free = _may_change(key) or key == "cpu_precision"
            (allowed if is_free or has_steps_left else refused).append(change)
    return allowed, refused


def edited_files(config: Mapping[str, Any], now: Mapping[str, str]) -> list[str]:
    """Return the files that were edited, added or removed since the run began."""
    # A migration leaves None where a fingerprint can no longer be compared.
    then = {name: digest or now.get(name, "") for name, digest in config["fingerprints"].items()}
    # A module can only be added by an edit of another file, which shows by itself.
    differing = [path for path in files_not_among(now, then) if not _is_added_module(path, then)]
    return differing or files_not_among(then, now)


def _is_added_module(path: str, earlier: Collection[str]) -> bool:
    is_module = path.endswith(".py") or Path(path, "__init__.py").exists()
    return is_module and Path(path).name not in (Path(file).name for file in earlier)


def files_not_among(files: Mapping[str, str], others: Mapping[str, str]) -> list[str]:
    """Of fingerprints. By name rather than path, since a checkout may move."""
    known = {(Path(path).name, digest) for path, digest in others.items()}
    return [path for path, digest in files.items() if (Path(path).name, digest) not in known]


def lasting(values: Iterable[Sequence[Any]]) -> list[tuple[str, Any]]:
    """Return those of these settings or flags that a resumed run must keep."""
    return [(key, value) for key, value in values if not _may_change(key)]


def _may_change(key: str) -> bool:
    return "game" not in key.split(".") and not MAY_CHANGE.isdisjoint(key.split("."))


def flat_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as config.json would store them, with the keys of `--set`."""
    return dict(flat(json.loads(as_json(settings.model_dump()))))


def extendable_stages(run: Path, config: Mapping[str, Any]) -> dict[str, int]:
    """Those that no trained stage builds on, with the steps that they have taken."""
    stages, taken = config["settings"]["stages"], _steps_taken(run)
    last = max((i for i, each in enumerate(stages) if taken[each["name"]]), default=0)
    # An SFT stage's traces depend on its steps.
    return {each["name"]: taken[each["name"]] for each in stages[last:] if each["kind"] != "sft"}


def with_steps_by_stage(flags: Flags, earlier: Flags, extendable: Collection[str]) -> Flags:
    """A new `--steps` is for the stages that can still take it."""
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
    """Back in the first ended stage that has been given more steps, if there is one."""
    ended = {each["name"]: each for each in state.results.get("stages", ())}
    taken = _steps_taken(run) | Counter({name: each["steps"] for name, each in ended.items()})
    for index, stage in enumerate(settings.stages[: state.stage]):
        planned = ended[stage.name]["planned"] if stage.name in ended else taken[stage.name]
        is_built_on = any(taken[each.name] for each in settings.stages[index + 1 :])
        if stage.steps > planned and not is_built_on:
            later = {each.name for each in settings.stages[index:]}
            results = {key: own for key, own in state.results.items() if key not in _OF_THE_END}
            if final := state.results.get("final"):
                results["earlier_verdicts"] = final["looks"]
            results["stages"] = [each for name, each in ended.items() if name not in later]
            steps, was_lost = taken[stage.name], ("lost_stage", stage.name)
            here: StageStep | None = {"stage": stage.name, "step": state.steps} if steps else None
            return replace(
                state,
                stage=index,
                stage_step=steps,
                trainer=(state.last_trainer or {"step": steps}) if steps else None,
                last_trainer=None,
                extended_from=ended.get(stage.name, {}).get("rolled_back_to") or here,
                warnings=[e for e in state.warnings if (e["check"], e["stage"]) != was_lost],
                results=results,
                log_sizes={n: size for n, size in state.log_sizes.items() if "/final_" not in n},
            )
    return state


def _steps_taken(run: Path) -> Counter[str]:
    return Counter(each["stage"] for each in read_lines(run / "metrics.jsonl"))
