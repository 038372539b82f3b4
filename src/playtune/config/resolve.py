"""Layers the profile, the recipe and the flags into one set of settings."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from playtune.config import trl_names
from playtune.config.adapters import adapter_settings, teachers_shape
from playtune.config.chat_template import template_text
from playtune.config.profiles import PROFILES
from playtune.config.recipe import Recipe
from playtune.config.settings import GRPO, SFT, STAGE_TYPES, Checks, Distill, Settings, Stage
from playtune.config.suited import SUITED, suited_settings
from playtune.games import given as objects
from playtune.games.reward_specs import RewardSpec, edited, parse_rewards
from playtune.games.types import Game
from playtune.utils.errors import ConfigError, invalid_value, unknown
from playtune.utils.secrets import remember_secrets

_NOT_SETTABLE = {
    *("recipe", "profile", "game_file", "game", "stages", "kind", "name", "checks", "given")
}
_RESERVED_STAGE_NAMES = {"game", "best", "base", "start", "final", "checks"}
_LISTS = {"opponents", "report_to"}
TEXT_FIELDS = {
    *("model", "adapter", "frozen", "traces", "data", "test_data", "teacher", "gold"),
    "chat_template",
}


def resolve(
    recipe: Recipe,
    name: str,
    profile: str,
    flags: Sequence[tuple[str, Any]] = (),
    given: objects.Given | None = None,
) -> Settings:
    """Return the settings of a run.

    The layers are the profile, the recipe, the recipe's settings for that profile, and the flags. A
    later layer overrides an earlier one. A recipe without stages starts from the settings that suit
    its game. `given` holds the Python objects that the flags name, and the recipe's objects are
    added to it.
    """
    for wanted in (profile, *recipe.profiles):
        if wanted not in PROFILES:
            raise unknown("profile", wanted, PROFILES)
    _check_stage_names(recipe.stages)
    given = {} if given is None else given
    settings = _layered(recipe, name, profile, flags, given, {})
    if recipe.stages is SUITED:
        return _layered(recipe, name, profile, flags, given, suited_settings(settings))
    return settings


def _layered(
    recipe: Recipe,
    name: str,
    profile: str,
    flags: Sequence[tuple[str, Any]],
    given: objects.Given,
    suited: Mapping[str, Any],
) -> Settings:
    game = recipe.game
    source = objects.add(given, game) if isinstance(game, Game) else os.fspath(game)
    draft = _Draft(
        {"game_file": source, "game": {}, "checks": {}, "given": given},
        [{"name": stage.name, "kind": stage.kind, "game": {}} for stage in recipe.stages],
    )
    draft.apply_defaults(PROFILES[profile])
    for stage, written in zip(draft.stages, recipe.stages, strict=True):
        stage.update(written.model_dump(exclude_unset=True, exclude={"rewards", "traces"}))
        if isinstance(written, SFT) and written.traces is not None:
            stage["traces"] = objects.as_text(given, written.traces)
        if isinstance(written, GRPO):
            stage["rewards"] = parse_rewards(written.rewards, given)
    draft.apply([*suited.items(), *recipe.settings.items()])
    if profile == "smoke":  # The smoke profile must stay small, whatever sizes the recipe sets.
        draft.apply_defaults(
            {key: suited.get(key, default) for key, default in PROFILES[profile].items()}
        )
    draft.apply([*recipe.profiles.get(profile, {}).items(), *flags])
    layers = recipe.settings, recipe.profiles.get(profile, {}), dict(flags)
    for stage in draft.stages:
        if stage["kind"] == "sft" and stage.get("steps") == 0 and _is_given_data(stage, layers):
            stage["steps"] = PROFILES[profile].get("sft.steps", SFT().steps)
    settings = draft.finish(name, profile)
    if settings.adapter:
        # The adapter's model, template, rank and alpha override the profile and the recipe.
        draft.apply(adapter_settings(settings, dict(flags)).items())
    else:
        shape = teachers_shape(settings).items()
        draft.apply((key, value) for key, value in shape if key not in dict(flags))
    _check_distillation(settings := draft.finish(name, profile), dict(flags))
    return settings


def _is_given_data(stage: Mapping[str, Any], layers: Sequence[Mapping[str, Any]]) -> bool:
    """Tell whether a layer gives the SFT stage data, and no layer from there on sets its steps."""

    def sets(layer: Mapping[str, Any], *fields: str) -> bool:
        keys = (f"{prefix}.{field}" for prefix in (stage["name"], "sft") for field in fields)
        return any(layer.get(key) is not None for key in keys)

    deciding = [layer for layer in layers if sets(layer, "steps", "traces", "teacher")]
    return bool(deciding) and not sets(deciding[-1], "steps")


def with_flags(settings: Settings, flags: Sequence[tuple[str, Any]]) -> Settings:
    """Return a copy of resolved settings, with these flags applied."""
    top: dict[str, Any] = dict(settings)
    top |= {"game": dict(settings.game), "checks": dict(settings.checks)}
    name, profile, stages = top.pop("recipe"), top.pop("profile"), top.pop("stages")
    draft = _Draft(top, [dict(stage) | {"game": dict(stage.game)} for stage in stages])
    draft.apply(flags)
    return draft.finish(name, profile)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. The value is parsed as JSON if possible, unless the setting is text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ConfigError(f"--set takes KEY=VALUE, not {text!r}.")
    if key.split(".")[-1] in TEXT_FIELDS:
        return key, value
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


@dataclass
class _Draft:
    top: dict[str, Any]
    stages: list[dict[str, Any]]

    def apply_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Apply a profile's defaults, except those for a kind of stage that the recipe lacks."""
        absent = STAGE_TYPES.keys() - {stage["kind"] for stage in self.stages}
        self.apply(item for item in defaults.items() if item[0].split(".")[0] not in absent)

    def apply(self, assignments: Iterable[tuple[str, Any]]) -> None:
        for key, value in assignments:
            remember_secrets({key: value})
            if key == "steps":
                kinds = {stage["kind"] for stage in self.stages} - {"sft"} or {"grpo"}
                self.apply((f"{kind}.steps", value) for kind in kinds)
                continue
            prefix, _, rest = key.partition(".")
            stages = [stage for stage in self.stages if prefix in (stage["name"], stage["kind"])]
            field = rest if stages else key
            is_game_option = field.startswith("game.")
            if not is_game_option and key not in self._keys():
                if prefix in STAGE_TYPES and not stages:
                    kind = STAGE_TYPES[prefix].__name__
                    raise ConfigError(f"This recipe has no {kind} stage for {key} to change.")
                raise self._unknown(key, stages)
            if field in ("rewards", "score_rewards") and value is not None:
                value = parse_rewards(value, self.top["given"])
                _check_removals(value, stages)
            for target in stages or [self.top]:
                if is_game_option:
                    target["game"][field.removeprefix("game.")] = value
                elif prefix == "checks":
                    names = Checks.model_fields if rest == "all" else [rest]
                    target["checks"] |= dict.fromkeys(names, value)
                elif field == "traces" and value is not None:
                    target[field] = objects.as_text(self.top["given"], value)
                elif field == "chat_template":
                    target[field] = template_text(value)
                elif field == "rewards":
                    target[field] = edited(target.get(field, ()), value or ())
                else:
                    target[field] = (
                        _as_list(value) if field in _LISTS and value is not None else value
                    )

    def _unknown(self, key: str, stages: list[dict[str, Any]]) -> ConfigError:
        if key == "game":
            return ConfigError(
                "A recipe names its game, which --set cannot replace. Write another recipe, or "
                "change an option of the game with game.NAME=VALUE."
            )
        prefix, dot, name = key.rpartition(".")
        kinds = {f"{stage['kind']}.": stage["kind"] for stage in self.stages}
        kinds = {prefix + dot: stages[0]["kind"]} if stages else kinds
        is_known_name = any(known.rpartition(".")[2] == name for known in self._keys())
        if not is_known_name and (hint := trl_names.pointer(name, kinds)):
            return ConfigError(f"Unknown setting {key!r}. {hint}")
        if stages and name in self._keys():
            return ConfigError(f"{name} is a setting of the whole run. Leave out {prefix + dot!r}.")
        return unknown("setting", key, self._keys())

    def _keys(self) -> set[str]:
        checks = {f"checks.{name}" for name in ("all", *Checks.model_fields)}
        return (
            (Settings.model_fields.keys() - _NOT_SETTABLE)
            | checks
            | {
                f"{prefix}.{field}"
                for stage in self.stages
                for prefix in (stage["name"], stage["kind"])
                for field in STAGE_TYPES[stage["kind"]].model_fields.keys() - _NOT_SETTABLE
            }
        )

    def finish(self, name: str, profile: str) -> Settings:
        stages = []
        for stage in self.stages:
            try:
                stages.append(STAGE_TYPES[stage["kind"]](**stage))
            except ValidationError as error:
                raise invalid_value(error, f"{stage['name']}.") from None
        try:
            settings = Settings(recipe=name, profile=profile, stages=tuple(stages), **self.top)
        except ValidationError as error:
            raise invalid_value(error) from None
        if settings.max_answer_tokens >= settings.context:
            raise ConfigError("max_answer_tokens leaves no room for a prompt. Raise context.")
        return settings


def _check_distillation(settings: Settings, flags: dict[str, Any]) -> None:
    if settings.prunes and not (settings.prune_channels or settings.prune_layers):
        raise ConfigError(
            "Distillation needs a teacher. Pass a model or an adapter to --teacher. Or, to distil "
            "the model into a pruned copy of itself, pass --set prune_channels=0.25."
        )
    if settings.prunes and settings.adapter:
        raise ConfigError("An adapter does not fit a pruned copy of its model. Pass --teacher too.")
    if not settings.prunes and (flags.get("prune_channels") or flags.get("prune_layers")):
        raise ConfigError(
            "Pruning needs a distillation stage without --teacher, in which the model teaches its "
            "pruned copy."
        )
    if not settings.full_training:
        return
    if others := [
        stage.name for stage in settings.stages if stage.steps and not isinstance(stage, Distill)
    ]:
        raise ConfigError(
            f"full_training is for distillation only, but {others[0]} is another kind of stage."
        )
    if settings.adapter or settings.load_in_4bit or settings.cpu_precision == "bf16":
        raise ConfigError(
            "full_training needs weights in full precision, and no adapter. Leave out --adapter, "
            "load_in_4bit and cpu_precision. To start from an adapter, pass its merged export to "
            "--model."
        )


def _as_list(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [text for item in items if (text := str(item).strip())]


def _check_removals(edits: list[RewardSpec], stages: list[dict[str, Any]]) -> None:
    """Refuse a misspelt `-name`, which would otherwise give an ablation that removes nothing."""
    used = {spec.name for stage in stages for spec in stage["rewards"]}
    for edit in edits:
        if edit.sign == "-" and edit.name not in used:
            raise unknown("reward to remove", str(edit)[1:], used)


def _check_stage_names(stages: Sequence[Stage]) -> None:
    names = [stage.name for stage in stages]
    for stage in stages:
        taken = _RESERVED_STAGE_NAMES | (STAGE_TYPES.keys() - {stage.kind})
        if names.count(stage.name) > 1 or stage.name in taken:
            raise ConfigError(f"The stage name {stage.name!r} is taken. Choose another.")
