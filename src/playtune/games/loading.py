"""Builds a game from its file and its options."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, get_origin

from pydantic import ValidationError

from playtune.games import bytecode, plugins
from playtune.games import given as objects
from playtune.games.dataset import DatasetGame
from playtune.games.guarded import GuardedGame
from playtune.games.loaded import LoadedGame
from playtune.games.mixture import Mixture
from playtune.games.reward_specs import RewardSpec, parse_rewards
from playtune.games.rewards import Reward, load_rewards, require_columns
from playtune.games.tasks import OWN_REWARD
from playtune.games.types import MOST_SEATS, Episode, Game
from playtune.games.user_code import UserCode
from playtune.utils.errors import ConfigError, invalid_value, unknown
from playtune.utils.folders import folder_of
from playtune.utils.secrets import remember_secrets
from playtune.utils.time_limit import TimedOut, time_limit

IN_A_RECIPE = "::recipe"
"""A suffix for a recipe's name or path. It refers to the game that the recipe defines."""


def load_guarded_game(
    source: str | Game,
    options: Mapping[str, Any],
    timeout: float,
    given: Mapping[str, Any] | None = None,
    score_rewards: Sequence[RewardSpec | str] = (),
    group_rows: bool = True,
) -> LoadedGame:
    """Load a game and wrap it in checks. `score_rewards` score a dataset that has no `score`."""
    rewards = partial(load_rewards, score_rewards, timeout, given)
    if isinstance(source, str) and objects.is_given(source):
        source = objects.find(given or {}, source)
    game, code = _made(source, options, timeout)
    guarded = partial(_guarded, rewards=rewards, group_rows=group_rows)
    if not isinstance(game, Mixture):
        return LoadedGame(members={None: guarded(game, code)}, weights={None: 1})
    members: dict[str | None, GuardedGame] = {}
    for name, entry in game.games.items():
        member, member_options = (
            entry if isinstance(entry, list | tuple) and len(entry) == 2 else (entry, {})
        )
        is_game = isinstance(member, str | os.PathLike | Game) and isinstance(
            member_options, Mapping
        )
        if not is_game or isinstance((made := _made(member, member_options, timeout))[0], Mixture):
            raise ConfigError(
                f"{name} in the mixture is {entry!r:.100}. Give a single game, its name or its "
                "path, or a pair of that and its options."
            )
        files = [] if isinstance(member, Game) else [made[1].path]
        members[name] = guarded(*made, files)
    weights = {name: weight for name in members if (weight := game.weights.get(str(name), 1))}
    if len({members[name].seats for name in weights}) > 1:
        seats = ", ".join(f"{name} has {members[name].seats}" for name in weights)
        raise ConfigError(
            f"Games that are trained together need the same number of seats, but {seats}. Give a "
            "game weight 0 to evaluate it without training on it."
        )
    return LoadedGame(members=members, weights=weights)


def _made(
    source: Game | str | os.PathLike[str], options: Mapping[str, Any], timeout: float
) -> tuple[Game, UserCode]:
    remember_secrets(options)
    if isinstance(source, str) and source.endswith(IN_A_RECIPE):
        source = plugins.load("recipe", source.removesuffix(IN_A_RECIPE)).recipe.game
    if isinstance(source, Game):
        game, name, path = source, objects.name_of(source), objects.file_of(source)
        if options and not is_all_options(game):
            raise ConfigError(
                f"This {name} has state besides its options, so game.{next(iter(options))} cannot "
                "be set. Create it with that value, or give the path of the game's file."
            )
        if options:
            game = _build(type(game), options_of(game) | dict(options), path, timeout)
    else:
        path = plugins.locate("game", os.fspath(source))
        game, name = load_game(os.fspath(source), options, timeout), path.stem
    remember_secrets(vars(game))
    if game.seats not in range(1, MOST_SEATS + 1):
        raise ConfigError(f"A game has 1 to {MOST_SEATS} seats, and {name} has {game.seats!r}.")
    return game, UserCode(f"game {name}", path, timeout)


def _guarded(
    game: Game,
    code: UserCode,
    files: Sequence[Path] = (),
    *,
    rewards: Callable[[], list[Reward]],
    group_rows: bool,
) -> GuardedGame:
    if not group_rows and "group_rows" in type(game).model_fields:
        game = game.model_copy(update={"group_rows": False})
        vars(game).pop("rows", None)  # a dataset has already cached its splits
    files = [*files, *(path for file in files for path in sorted(plugins.imported_by(file)))]
    if not isinstance(game, DatasetGame):
        return GuardedGame(game=game, code=code, code_files=tuple(files))
    if factory := game.environment_factory:  # an error should name the line in the user's file
        first = next(iter(factory.values())) if isinstance(factory, dict) else factory
        code = replace(code, path=objects.file_of(getattr(first, "reset", first)))
    names = dict.fromkeys(filter(None, (box.reward_name for box in game.toolboxes.values())))
    environment_rewards = [
        Reward(name, 1.0, code, partial(_environment_rewards, name)) for name in names
    ]
    score_objects: objects.Given = {}
    specs = [] if game.score is None else parse_rewards(game.score, score_objects)
    scorers = load_rewards(specs, code.timeout, score_objects) or [*rewards(), *environment_rewards]
    if specs and (judges := [scorer.name for scorer in scorers if scorer.is_judge]):
        raise ConfigError(
            f"{judges[0]} is a judge, which never decides the verdict. "
            "Use another reward as the score."
        )
    scorers = [scorer for scorer in scorers if not scorer.is_judge]
    bundled, paths = plugins.bundled("reward"), [scorer.code.path for scorer in scorers]
    if not scorers or bundled["payoffs"] in paths:
        raise ConfigError(
            "Nothing scores this dataset's answers: neither a judge nor `payoffs` can. Give it "
            "score=FUNCTION, or pass --set game.score=FILE.py::FUNCTION."
        )
    require_columns(scorers, game.columns)
    for check in filter(None, (scorer.check_row for scorer in scorers)):
        game.check_rows(check)
    if bundled["correct"] in paths:
        game.require_clear_answers()
    files += [plugins.locate("reward", spec.source) for spec in specs if not spec.object]
    return GuardedGame(
        game=game,
        code=code,
        scorers=tuple(scorers),
        has_own_score=bool(specs),
        own_rewards=tuple(environment_rewards),
        code_files=tuple(files),
    )


def _environment_rewards(name: str, completions: Any, episodes: list[Episode]) -> list[Any]:
    return [episode.facts.get(OWN_REWARD, {}).get(name) for episode in episodes]


def object_fingerprint(value: Any) -> str:
    """Return the fingerprint of a game or a reward, leaving out a dataset's rows.

    The rows have their own fingerprint.
    """
    return bytecode.fingerprint(value, _options_to_fingerprint(value))


def files_used_by(value: Any) -> set[Path]:
    """Return the files of the user's modules that a game or a reward imports."""
    members = value.games.values() if isinstance(value, Mixture) else ()
    games = (entry[0] if isinstance(entry, list | tuple) else entry for entry in members)
    files = bytecode.imported_files(value, _options_to_fingerprint(value))
    files = files.union(*(files_used_by(game) for game in games if isinstance(game, Game)))
    return files.union(*map(plugins.imported_by, files))


def _options_to_fingerprint(value: Any) -> dict[str, Any]:
    options = options_of(value) if isinstance(value, Game) else {}
    if isinstance(value, DatasetGame):
        options |= {"data": None, "test_data": None}
        options["described"] = [toolbox.described for toolbox in value.toolboxes.values()]
    if isinstance(value, Mixture):
        entries = (
            entry if isinstance(entry, list | tuple) else [entry] for entry in value.games.values()
        )
        members = [
            [object_fingerprint(part) if isinstance(part, Game) else part for part in entry]
            for entry in entries
        ]
        options["games"] = [list(value.games), members]
    return options


def options_of(game: Game) -> dict[str, Any]:
    """Return the options that were passed when the game was created."""
    return {name: getattr(game, name) for name in sorted(game.model_fields_set)}


def is_all_options(game: Game) -> bool:
    """Tell whether the game's options alone are enough to create the same game again."""
    if type(game) in (DatasetGame, Mixture):
        return True
    with suppress(Exception):
        return type(game)(**options_of(game)) == game
    return False


def load_game(name_or_path: str, options: Mapping[str, Any], timeout: float = 0) -> Game:
    classes = game_classes(plugins.load("game", name_or_path, timeout))
    if len(classes) != 1:
        raise ConfigError(
            f"{name_or_path} must define one subclass of playtune.Game with a `match` method, "
            f"but has {len(classes)}."
        )
    return _build(classes.pop(), options, plugins.locate("game", name_or_path), timeout)


def game_classes(module: ModuleType) -> set[type[Game]]:
    """Return a module's concrete game classes, except those that another of them inherits from."""
    classes = {
        value
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, Game) and not inspect.isabstract(value)
    }
    classes = classes - {DatasetGame, Mixture} or classes  # `from playtune import *` adds these
    return classes - {base for game_class in classes for base in game_class.__mro__[1:]}


def _build(game_class: type[Game], options: Mapping[str, Any], path: Path, timeout: float) -> Game:
    values = dict(options)
    for name, value in options.items():
        if name not in game_class.model_fields:
            raise unknown("setting", f"game.{name}", (f"game.{n}" for n in game_class.model_fields))
        wants_list = get_origin(game_class.model_fields[name].annotation) in (list, tuple)
        if wants_list and isinstance(value, str):
            values[name] = [item.strip() for item in value.split(",")]
    try:
        with folder_of(path).in_use(), time_limit(timeout):
            return game_class(**values)
    except ConfigError:
        raise
    except ImportError as error:
        raise ConfigError(f"The game cannot be set up: {error}") from error
    except ValidationError as error:
        raise invalid_value(error, "game.") from None
    except (Exception, SystemExit, TimedOut) as error:
        cause = plugins.describe_failure(error, path)
        raise ConfigError(f"The game cannot be set up: {cause}") from error
