"""A mixture of several games that are trained and evaluated together."""

from typing import Annotated, Any

from pydantic import Field, ValidationError

from playtune.games.types import Game, Match, Split
from playtune.utils.errors import ConfigError, invalid_value, unknown


class Mixture(Game):
    games: dict[Annotated[str, Field(pattern=r"^[\w-]{1,60}$")], Any] = Field(
        min_length=1, max_length=64, repr=False
    )
    """The games, under names that you choose.

    Each is a game, its name or path, or a pair of one of those and its options.
    """
    weights: dict[str, Annotated[float, Field(ge=0, le=1e9)]] = Field(default_factory=dict)
    """The games' weights by name. The default is 1, and a game of weight 0 is only evaluated."""

    def __init__(self, games: Any = None, **options: Any) -> None:
        try:
            super().__init__(**({} if games is None else {"games": games}), **options)
        except ValidationError as error:
            raise invalid_value(error, "game.") from None
        for name in self.weights.keys() - self.games.keys():
            raise unknown("game in weights", name, self.games)
        if not any(self.weights.get(name, 1) for name in self.games):
            raise ConfigError(
                "Every game of the mixture has weight 0. Give at least one a positive weight."
            )

    def match(self, split: Split, seed: int) -> Match:
        raise ConfigError(
            "A Mixture cannot create matches by itself. Pass it to a Recipe as its game."
        )
