"""Builds a game from its file and its options."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, get_origin

from pydantic import ValidationError

from playtune.games import given as objects
from playtune.games import plugins
from playtune.games.guarded import GuardedGame
from playtune.games.types import MOST_SEATS, Game
from playtune.games.user_code import UserCode
from playtune.utils.errors import ConfigError, invalid_value, unknown
from playtune.utils.time_limit import TimedOut, time_limit


def load_guarded_game(
    source: str, options: Mapping[str, Any], timeout: float, given: Mapping[str, Any] | None = None
) -> GuardedGame:
    if objects.is_given(source):
        game = objects.find(given or {}, source)
        name, path = objects.name_of(game), objects.file_of(game)
        if options and not is_all_options(game):
            raise ConfigError(
                f"This {name} holds more than its options, so game.{next(iter(options))} cannot "
                "be set. Make it with that value, or name the game by its file."
            )
        if options:
            game = _build(type(game), options_of(game) | dict(options), path, timeout)
    else:
        path, game = plugins.locate("game", source), load_game(source, options, timeout)
        name = path.stem
    if game.seats not in range(1, MOST_SEATS + 1):
        raise ConfigError(f"A game has 1 to {MOST_SEATS} seats, and {source} has {game.seats!r}.")
    return GuardedGame(game=game, code=UserCode(f"game {name}", path, timeout))


def options_of(game: Game) -> dict[str, Any]:
    """Those that it was made with."""
    return {name: getattr(game, name) for name in sorted(game.model_fields_set)}


def is_all_options(game: Game) -> bool:
    """Whether they make the same game again."""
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
    """Without those that another builds on."""
    classes = {
        value
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, Game) and not inspect.isabstract(value)
    }
    return classes - {base for each in classes for base in each.__mro__[1:]}


def _build(game_class: type[Game], options: Mapping[str, Any], path: Path, timeout: float) -> Game:
    values = dict(options)
    for name, value in options.items():
        if name not in game_class.model_fields:
            raise unknown("setting", f"game.{name}", (f"game.{n}" for n in game_class.model_fields))
        wants_list = get_origin(game_class.model_fields[name].annotation) in (list, tuple)
        if wants_list and isinstance(value, str):
            values[name] = [item.strip() for item in value.split(",")]
    try:
        with time_limit(timeout):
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
