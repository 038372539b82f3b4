"""Builds a game from its file and its options."""

import inspect
from collections.abc import Mapping
from typing import Any, get_origin

from pydantic import ValidationError

from playtune import plugins
from playtune.errors import BadInput, invalid_value, unknown
from playtune.games.guarded import GuardedGame
from playtune.games.types import Game
from playtune.games.user_code import UserCode
from playtune.time_limit import TimedOut, time_limit


def load_guarded_game(name_or_path: str, options: Mapping[str, Any], timeout: float) -> GuardedGame:
    path = plugins.locate("game", name_or_path)
    game = load_game(name_or_path, options, timeout)
    if game.seats not in (1, 2):
        raise BadInput(f"A game has one seat or two, and {name_or_path} has {game.seats!r}.")
    return GuardedGame(game=game, code=UserCode(f"game {path.stem}", path, timeout))


def load_game(name_or_path: str, options: Mapping[str, Any], timeout: float = 0) -> Game:
    module = plugins.load("game", name_or_path, timeout)
    classes = {
        value
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, Game) and not inspect.isabstract(value)
    }
    if len(classes) != 1:
        raise BadInput(
            f"{name_or_path} must define one subclass of playtune.Game with a `match` method, "
            f"but has {len(classes)}."
        )
    game_class = classes.pop()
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
    except BadInput:
        raise
    except ImportError as error:
        raise BadInput(f"The game cannot be set up: {error}") from error
    except ValidationError as error:
        raise invalid_value(error, "game.") from None
    except (Exception, SystemExit, TimedOut) as error:
        cause = plugins.describe_failure(error, plugins.locate("game", name_or_path))
        raise BadInput(f"The game cannot be set up: {cause}") from error
