"""Plays the held-out games. They are the same for every model, stage and run seed."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from playtune.config.settings import FROZEN
from playtune.evaluation.controls import Controls, Play, replaying_the_best
from playtune.evaluation.results import Probs
from playtune.games.loop import Decision, Player, ScriptedPlayer, play_fixed, scripted_players
from playtune.games.types import EXPERT, Control, Episode, Game, Messages, Split, Turn
from playtune.models.backends.base import Backend
from playtune.models.backends.served import ServedBackend
from playtune.models.weights import Weights
from playtune.utils.seeds import derive_seed, seed_globals

SAMPLES = 128
_NEARLY_ALL = 0.95

Playing = Backend | ServedBackend
Adapters = Sequence[Weights | None]
"""One adapter for all seats, or one for each seat. None means the live adapter."""


class Games(NamedTuple):
    episodes: list[Episode]
    probs: Probs | None = None
    for_metrics: Sequence[Episode] = ()
    """The episodes against the game's `metric_opponents`."""


def play_validation(backend: Backend, game: Game, ours: Adapters) -> Games:
    with _held_out(backend, ours, "validation") as (players, play):
        return Games(play(game, players), _probs(backend, game, players[0]))


def play_final(
    backend: Playing,
    game: Game,
    controls: Sequence[Control],
    ours: Adapters,
    holds_out_draws: bool = False,
) -> Iterator[tuple[str, Games]]:
    """Play the final games, and yield the model's (named `model`), then each control's."""
    with _held_out(backend, ours, "final") as (model, play):

        def on(game: Game) -> Play:
            return lambda player, seeds: play(game, [player], seeds)

        episodes = play(game, model)
        further = [
            episode
            for name in game.metric_opponents()
            for episode in _play(backend, "final", scripted_players(game, [name]), game, model)
        ]
        yield "model", Games(episodes, _probs(backend, game, model[0]), further)
        scripts = Controls(game, episodes, backend.as_turn)
        for control in controls:
            if control.script:
                played = scripts.legally(ScriptedPlayer(control.script), on(control.game or game))
            else:
                played = play(control.game or game, model)
            yield control.name, Games(played)
        for name, played in scripts.of_the_library(controls, on(game), holds_out_draws):
            yield name, Games(played)
        if EXPERT in game.opponents() and all(control.name != EXPERT for control in controls):
            yield EXPERT, Games(play(game, [scripted_players(game, [EXPERT])[EXPERT]]))


def play_baseline(
    backend: Backend, adapters: Adapters, game: Game, temperature: float | None = None
) -> Games:
    with _held_out(backend, adapters, "final", temperature) as (players, play):
        return Games(play(game, players))


def play_best_answers(backend: Playing, game: Game, sampled: Sequence[Episode]) -> Games:
    """Play the final games with the best of these episodes for each prompt."""
    return Games(_play(backend, "final", None, game, [replaying_the_best(sampled)]))


def play_substitute(
    backend: Backend, game: Game, adapters: Adapters, seat: int, substitute: Player
) -> list[Episode]:
    """Play the final games with `substitute` in place of one seat's adapter."""
    # The run's sampler is not needed, so its memory stays free for the substitute.
    if len(adapters) == 1 and not backend.frozen:
        return _play(backend, "final", None, game, [substitute])
    with _held_out(backend, adapters, "final") as (players, play):
        return play(game, [*players[:seat], substitute, *players[seat + 1 :]])


@contextmanager
def _held_out(
    backend: Playing, adapters: Adapters, split: Split, temperature: float | None = None
) -> Iterator[tuple[Sequence[Player], Callable[..., list[Episode]]]]:
    """Provide a player for each adapter, and a function that plays the split's games."""
    frozen = [backend.frozen] if backend.frozen else []
    temperature = backend.spec.eval_temperature if temperature is None else temperature
    with backend.players(temperature, [*adapters, *frozen]) as models:
        against = {FROZEN: models[-1]} if frozen else None
        yield models[: len(adapters)], partial(_play, backend, split, against)


def _play(
    backend: Playing,
    split: Split,
    against: Mapping[str, Player] | None,
    game: Game,
    players: Sequence[Player],
    seeds: Sequence[int] | None = None,
) -> list[Episode]:
    seeds = range(backend.spec.games_in(split)) if seeds is None else seeds
    seed_globals(split)
    return play_fixed(game, split, seeds, players, derive_seed(split), against)


def _probs(backend: Playing, game: Game, player: Player) -> Probs:
    return answer_probs(player, game.situations(), not backend.spec.eval_temperature)


def answer_probs(player: Player, situations: Mapping[str, Messages], is_greedy: bool) -> Probs:
    """Estimate the probability of each of the player's answers in each situation."""
    count = 1 if is_greedy else SAMPLES
    decisions = [
        Decision(messages, derive_seed(name, number))
        for name, messages in situations.items()
        for number in range(count)
    ]
    turns = player.answer(decisions) if decisions else []
    return {
        name: _observed([turn for turn in turns[index * count : (index + 1) * count] if turn])
        for index, name in enumerate(situations)
    }


def _observed(turns: list[Turn]) -> dict[str, float]:
    """Return the distribution of the sampled answers.

    If the sampler's probabilities of the distinct answers sum to nearly 1, they are used.
    Otherwise each answer gets its frequency in the sample.
    """
    exact: dict[str, float] = {}
    for turn in {turn.answer_ids: turn for turn in turns}.values():
        exact[turn.move] = exact.get(turn.move, 0) + math.exp(sum(turn.sampler_logprobs))
    weights = exact if sum(exact.values()) > _NEARLY_ALL else Counter(turn.move for turn in turns)
    return {text: weight / sum(weights.values()) for text, weight in weights.items()}
