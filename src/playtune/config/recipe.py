"""A recipe: one experiment, written as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from playtune import plugins
from playtune.config.settings import STAGE_TYPES, Stage
from playtune.errors import BadInput, unknown


@dataclass(frozen=True, kw_only=True)
class Recipe:
    game: str
    """A name in envs/, or a path."""
    stages: Sequence[Stage]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keys as for `--set`."""
    profiles: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Further settings, by the profile that they are for."""

    def __post_init__(self) -> None:
        listed = isinstance(self.stages, list | tuple)
        if not listed or not all(isinstance(stage, Stage) for stage in self.stages):
            raise BadInput("stages must be a list such as [SFT(), GRPO(name=..., rewards=[...])].")
        parts = self.profiles.values() if isinstance(self.profiles, Mapping) else [None]
        if not all(isinstance(part, Mapping) for part in (self.settings, *parts)):
            raise BadInput("settings must be a dict, and profiles a dict of dicts.")

    def only(self, *names: str) -> "Recipe":
        """The same experiment, cut down to these stages."""
        known = [stage.name for stage in self.stages]
        for name in names:
            if name not in known:
                raise unknown("stage", name, known)
        kept = [stage for stage in self.stages if stage.name in names]
        gone = {*known, *STAGE_TYPES} - {*names, *(stage.kind for stage in kept)}

        def still_meant(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in settings.items() if key.split(".")[0] not in gone}

        return replace(
            self,
            stages=kept,
            settings=still_meant(self.settings),
            profiles={name: still_meant(settings) for name, settings in self.profiles.items()},
        )


def load_recipe(name_or_path: str) -> Recipe:
    recipe = getattr(plugins.load("recipe", name_or_path), "recipe", None)
    if not isinstance(recipe, Recipe):
        raise BadInput(f"{name_or_path} is not a recipe: it needs `recipe = Recipe(...)`.")
    return recipe
