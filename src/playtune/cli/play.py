"""The `play` command, and `check` for a game."""

import argparse
import random
from collections.abc import Sequence

from playtune.cli.options import add_data_and_set, data_and_set
from playtune.config.settings import Settings
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_guarded_game
from playtune.games.loop import Decision, Player, play, scripted_players
from playtune.games.types import RANDOM, Game, Messages, Turn
from playtune.utils.errors import ConfigError
from playtune.utils.terminal import show


def play_game(arguments: list[str]) -> None:
    parser = _parser("play", "Plays one match in the terminal. You see what a model would see.")
    parser.add_argument("--against", metavar="NAME", help="a scripted opponent (default: random)")
    parser.add_argument("--seat", type=int, default=0, metavar="N", help="your seat (default 0)")
    parser.add_argument(
        "--seed", type=int, metavar="N", help="the seed of the match (default: random)"
    )
    options = parser.parse_args(arguments)
    game = _game(options)
    seed = random.SystemRandom().randrange(10**6) if options.seed is None else options.seed
    if options.seat not in range(game.seats) or seed < 0:
        raise ConfigError(
            f"--seat must be under {game.seats}, and --seat and --seed must not be negative."
        )
    players: list[Player] = [_Person()] * game.seats
    if game.seats > 1:
        names = list(game.opponents())
        if not names:
            raise ConfigError(
                f"{options.game} has no scripted opponent. Define `opponents` in the game."
            )
        name = options.against or (RANDOM if RANDOM in names else names[0])
        players = [scripted_players(game, [name])[name]] * game.seats
        players[options.seat] = _Person()
        show(f"Match {seed}, against {name}. The opponents are: {', '.join(names)}.")
    elif options.against:
        raise ConfigError(f"{options.game} has one seat. Leave out --against.")
    for episode in play(game, "train", [seed], players, seed):
        other = "They" if game.seats == 2 else f"Seat {episode.seat}"
        who = "You" if episode.seat == options.seat else other
        fault = "" if episode.valid else ", with an invalid move"
        show(f"\n{who} scored {episode.score:g}{fault}. {episode.action}")


def check_game(arguments: list[str]) -> None:
    options = _parser("check", "Checks that a game is suitable for training.").parse_args(arguments)
    game = _game(options)
    for remark in game.remarks():
        show(remark)
    for passed in check_conformance(game):
        show(f"  ok  {passed}")


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"playtune {command}", description=description)
    parser.add_argument(
        "game", metavar="GAME", help="a game's name from `playtune list`, or the path of its file"
    )
    add_data_and_set(parser, "an option of the game, such as game.rounds=5")
    return parser


def _game(options: argparse.Namespace) -> Game:
    values = {key.removeprefix("game."): value for key, value in data_and_set(options)}
    timeout = Settings.model_fields["code_timeout"].default
    return load_guarded_game(options.game, values, timeout, score_rewards=["correct"])


class _Person:
    def __init__(self) -> None:
        self._seen: Messages = []

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        [decision] = decisions
        *earlier, latest = decision.messages
        new = [
            message
            for message in earlier
            if message["role"] != "assistant" and message not in self._seen
        ]
        for message in (*new, latest):
            show(f"\n{message['content']}")
        self._seen = decision.messages
        try:
            return [Turn(decision.messages, input("> "))]
        except EOFError:
            raise ConfigError("The input ended before the match did.") from None
