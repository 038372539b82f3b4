"""The `play` command, and `check` for a game."""

import argparse
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from playtune.cli.options import add_data_and_set, add_trust_code, data_and_set
from playtune.config.profiles import choose_profile
from playtune.config.recipe import Recipe
from playtune.config.resolve import resolve
from playtune.config.settings import Settings
from playtune.games import plugins
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_guarded_game
from playtune.games.loop import Decision, Player, play
from playtune.games.served_player import opponents_named
from playtune.games.types import RANDOM, Episode, Game, Messages, Turn
from playtune.pipeline.players import players_of
from playtune.pipeline.targets import EvalTarget, find_target, settings_to_play, stored_settings
from playtune.storage.trust import guarding_run_code
from playtune.utils.errors import ConfigError
from playtune.utils.served import is_served, served_model
from playtune.utils.terminal import show


def play_game(arguments: list[str]) -> None:
    parser = _parser("play", "Plays one match in the terminal. You see what a model would see.")
    parser.add_argument(
        "--against",
        metavar="NAME",
        help="a scripted opponent (default: random), a run, an adapter, a model or URL#MODEL",
    )
    parser.add_argument("--seat", type=int, default=0, metavar="N", help="your seat (default 0)")
    parser.add_argument(
        "--seed", type=int, metavar="N", help="the seed of the match (default: random)"
    )
    add_trust_code(parser)
    options = parser.parse_args(arguments)
    name, seat = options.against or "", options.seat
    is_model = not is_served(name) and ("/" in name or (name and Path(name).is_dir()))
    target = find_target(name) if is_model else None
    with guarding_run_code([target.run] if target else [], options.trust_code):
        game = _game(options, _trained_options(target, options.game))
    seed = random.SystemRandom().randrange(10**6) if options.seed is None else options.seed
    if seat not in range(game.seats) or seed < 0:
        raise ConfigError(
            f"--seat must be under {game.seats}, and --seat and --seed must not be negative."
        )
    with ExitStack() as stack:
        if target:
            others = stack.enter_context(_model(target, options.game, game.seats))
            show(f"Seed {seed}, against {name}.")
        else:
            others = _opponent(game, name, seed) * game.seats
        # What another seat writes may be hidden from this one, unless the game says otherwise.
        players: list[Player] = [
            _Shown(other) if game.perfect_information else other for other in others
        ]
        players[seat : seat + 1] = [_Person()]
        episodes = play(game, "train", [seed], players, seed)
        if is_served(name):
            served_model(name).require_few_refusals()
        for episode in episodes:
            other = "They" if game.seats == 2 else f"Seat {episode.seat}"
            _show_result("You" if episode.seat == seat else other, episode)
        if game.seats == 1 and others:
            show(f"\nNow {name} plays the same match.")
            _show_result("They", *play(game, "train", [seed], [_Shown(others[0])], seed))


def _trained_options(target: EvalTarget | None, game: str) -> dict[str, Any]:
    """Return the game's options in the target's run. Refuse a run of another game."""
    if not target or not target.run:
        return {}
    trained = stored_settings(target.run)
    trained_on = Path(trained.game_file.partition("::")[0]).stem
    if trained_on != plugins.locate("game", game).stem:
        raise ConfigError(
            f"{target.run} was trained on {trained.game_file}. Play that game, or copy the adapter "
            "out of the run and pass the copy."
        )
    return trained.game


def _model(target: EvalTarget, game: str, seats: int) -> AbstractContextManager[Sequence[Player]]:
    profile = choose_profile()[0]
    like = (
        stored_settings(target.run)
        if target.run
        else resolve(Recipe(game=game, stages=[]), "play", profile)
    )
    profile = like.profile if like.backend == "cpu" else profile
    # vLLM takes minutes to start, which is too long for one match.
    settings = settings_to_play(target, like, profile, [("sampler", "model"), ("frozen", None)])
    return players_of(settings, settings.eval_temperature, seats)


def _opponent(game: Game, name: str, seed: int) -> list[Player]:
    """Return the scripted or served opponent, or none if the person plays alone."""
    names = list(game.opponents())
    if game.seats == 1 and not name:
        return []
    if not (name := name or next(iter([RANDOM] * (RANDOM in names) + names), "")):
        raise ConfigError(
            "The game has no scripted opponent. Define `opponents`, or pass --against."
        )
    player = opponents_named(game, [name])[name]
    show(f"Seed {seed}, against {name}." + f" The opponents are: {', '.join(names)}." * bool(names))
    return [player]


def _show_result(who: str, episode: Episode) -> None:
    fault = "" if episode.valid else ", with an invalid move"
    show(f"\n{who} scored {episode.score:g}{fault}. {episode.action}")


def check_game(arguments: list[str]) -> None:
    options = _parser("check", "Checks that a game is suitable for training.").parse_args(arguments)
    game = _game(options, {})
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


def _game(options: argparse.Namespace, defaults: dict[str, Any]) -> Game:
    values = defaults | {key.removeprefix("game."): value for key, value in data_and_set(options)}
    timeout = Settings.model_fields["code_timeout"].default
    return load_guarded_game(options.game, values, timeout, score_rewards=["correct"])


@dataclass(frozen=True)
class _Shown:
    """A player whose moves are printed."""

    player: Player

    def answer(self, decisions: Sequence[Decision]) -> Sequence[Turn | None]:
        turns = self.player.answer(decisions)
        for turn in filter(None, turns):
            show(f"\nThey answer: {turn.move}")
        return turns


@dataclass
class _Person:
    _seen: Messages = field(default_factory=list)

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
