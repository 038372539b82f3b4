"""A recipe: one experiment, written as data."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from playtune.config.settings import GRPO, STAGE_TYPES, Stage
from playtune.config.suited import SUITED
from playtune.games import plugins
from playtune.games.dataset import DatasetGame
from playtune.games.given import Given
from playtune.games.loading import IN_A_RECIPE, game_classes, is_all_options, options_of
from playtune.games.mixture import Mixture
from playtune.games.reward_specs import RewardSpec, parse_rewards
from playtune.games.types import Game
from playtune.utils.errors import ConfigError, unknown


@dataclass(frozen=True, kw_only=True)
class Recipe:
    game: str | os.PathLike[str] | Game
    """The name of a game in envs/, a path, or a Game object."""
    stages: Sequence[Stage] = SUITED
    """The stages of training. By default, they and their settings are chosen to suit the game."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings, with the same keys as `--set`."""
    profiles: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Further settings that apply to one profile only, keyed by its name."""

    def __post_init__(self) -> None:
        if not isinstance(self.game, str | os.PathLike | Game):
            raise ConfigError("game must be a name, a path, or an instance such as MyGame().")
        listed = isinstance(self.stages, list | tuple)
        if not listed or not all(isinstance(stage, Stage) for stage in self.stages):
            raise ConfigError(
                "stages must be a list such as [SFT(), GRPO(name=..., rewards=[...])]."
            )
        parts = self.profiles.values() if isinstance(self.profiles, Mapping) else [None]
        if not all(isinstance(part, Mapping) for part in (self.settings, *parts)):
            raise ConfigError("settings must be a dict, and profiles a dict of dicts.")

    def only(self, *names: str) -> "Recipe":
        """Return a copy of the recipe that has only the named stages."""
        if self.stages is SUITED:
            raise ConfigError(
                "This recipe names no stages. To skip its warm start, use --skip-sft."
            )
        known = [stage.name for stage in self.stages]
        for name in names:
            if name not in known:
                raise unknown("stage", name, known)
        kept = [stage for stage in self.stages if stage.name in names]
        gone = {*known, *STAGE_TYPES} - {*names, *(stage.kind for stage in kept)}

        def for_kept_stages(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in settings.items() if key.split(".")[0] not in gone}

        return replace(
            self,
            stages=kept,
            settings=for_kept_stages(self.settings),
            profiles={name: for_kept_stages(settings) for name, settings in self.profiles.items()},
        )


def load_recipe(name_or_path: str) -> Recipe:
    """Load a recipe by its name or path. For a game, return a recipe that suits the game."""
    if name_or_path in plugins.bundled("game").keys() - plugins.bundled("recipe"):
        return Recipe(game=name_or_path)
    module = plugins.load("recipe", name_or_path)
    recipe = getattr(module, "recipe", None)
    if not isinstance(recipe, Recipe):
        kinds = (value for value in vars(module).values() if isinstance(value, type))
        if any(issubclass(kind, Game) and kind not in (DatasetGame, Mixture) for kind in kinds):
            return Recipe(game=name_or_path)
        raise ConfigError(
            f"{name_or_path} is neither a recipe nor a game. It needs `recipe = Recipe(...)`, or a "
            "subclass of playtune.Game."
        )
    return _with_file_references(recipe, module, os.path.expanduser(name_or_path))


def _with_file_references(recipe: Recipe, module: ModuleType, file: str) -> Recipe:
    """Refer to the recipe's game and reward objects by their file, so any process can load them."""

    given: Given = {}

    def in_the_file(spec: RewardSpec) -> Any:
        if not spec.object:
            return spec
        is_top_level = getattr(module, spec.function, None) is given[spec.object]
        return replace(spec, source=file) if is_top_level else (given[spec.object], spec.weight)

    def with_specs(stage: GRPO) -> GRPO:
        rewards = list(map(in_the_file, parse_rewards(stage.rewards, given)))
        return stage.model_copy(update={"rewards": rewards}) if given else stage

    if recipe.stages is not SUITED:
        stages = [
            with_specs(stage) if isinstance(stage, GRPO) else stage for stage in recipe.stages
        ]
        recipe = replace(recipe, stages=stages)
    if type(recipe.game) in (DatasetGame, Mixture):
        return replace(recipe, game=file + IN_A_RECIPE)
    if not isinstance(game := recipe.game, Game) or game_classes(module) != {type(game)}:
        return recipe
    options = {f"game.{name}": value for name, value in options_of(game).items()}
    is_plain = all(isinstance(value, str | int | float | None) for value in options.values())
    if not (is_plain and is_all_options(game)):
        return recipe
    return replace(recipe, game=file, settings=options | dict(recipe.settings))
