"""Chooses settings that suit a game, for a recipe that names no stages.

docs/algorithms.md gives the reason for each setting.
"""

from bisect import bisect_left
from typing import Any, NamedTuple

from playtune.config.settings import GRPO, SFT, Settings
from playtune.games.loading import load_guarded_game
from playtune.games.loop import scripted_demonstration
from playtune.games.traits import Traits, traits_of
from playtune.games.types import EXPERT, RANDOM, SELF, Game

SUITED = (SFT(), GRPO(name="play", rewards=["payoffs"]))

_PLAYOUT_TURNS = 12_000  # The budget of playout turns in one step on a CPU.
_FEWEST_PLAYOUTS, _MOST_PLAYOUTS = 2, 32
_MUON_RATE_FACTOR = 6  # Muon's learning rate is this many times AdamW's.
# The final games are halved if they have more than this share of the training tokens. Both the
# trained model and the starting model play them.
_FINAL_SHARE = 1 / 3
# Enough playouts are averaged to cut their noise to this share of one playout's variance.
_NOISE_LEFT = 1 / 50
# These settings are for games that need a mixed strategy. Playouts would value the moves against a
# random opponent, and momentum would make the policy cycle.
_FOR_MIXED_PLAY: dict[str, Any] = {"eval_temperature": 1, "grpo.playouts": 0, "grpo.momentum": None}
_TO_SETTLE: dict[str, Any] = {
    "grpo.entropy_weight": 0.0,
    "grpo.schedule": "cosine",  # Its long tail of low learning rates lets the cycling die down.
    "grpo.kl_weight": 0.2,
    "grpo.kl_reference": "uniform",
    "grpo.kl_renew_every": 50,
}
# 16-bit logits move in steps of up to 0.25, which is too coarse to learn how often to bluff.
_FINE_LOGITS = {"cpu_precision": "fp32", "export_precision": "fp32"}


class _Size(NamedTuple):
    steps: int
    tokens: int
    """The budget of tokens for the positions of one step."""
    learning_rate: float
    final_games: int


_SIZES = {
    "smoke": _Size(40, 500, 2e-2, 64),
    "cpu": _Size(300, 1000, 3e-3, 1024),
    "t4": _Size(300, 2000, 5e-4, 1024),
}
_ON_A_LARGE_GPU = _Size(300, 8000, 5e-4, 1024)


def suited_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that suit the game, keyed as for `--set`.

    They take account of any method that the user has already chosen, such as the optimizer.
    """
    game = load_guarded_game(
        settings.game_file,
        settings.game,
        settings.code_timeout,
        settings.given,
        settings.scoring_rewards,
        settings.group_rows,
    )
    traits = traits_of(game)
    _, play = settings.stages
    assert isinstance(play, GRPO)
    suited: dict[str, Any] = {"grpo.estimator": "position"}
    if traits and play.legal_moves != "off" and _chooses_among_moves(game, traits):
        size = _SIZES.get(settings.profile, _ON_A_LARGE_GPU)
        suited |= _for_legal_moves(traits, size, settings) | _optimizer(play, size)
        suited["final_games"] = _final_games(traits, size)
    if "grpo.legal_moves" in suited or game.demonstration(0) is None:
        suited["sft.steps"] = 0
    if game.seats == 1:
        return suited
    if not (traits and traits.is_zero_sum):
        # Self-play alone would learn to defect, so the model trains against its evaluation
        # opponents.
        opponents = [name for name in game.evaluation_opponents() if name != EXPERT]
        return suited | _FOR_MIXED_PLAY | {"grpo.opponents": opponents or [SELF]}
    # With perfect information, a blunder by `random` misleads nobody, and leads to new positions.
    if not traits.hides_something:
        return suited | {"grpo.opponents": [SELF, RANDOM]}
    if "grpo.learning_rate" in suited:  # Large updates cycle around an equilibrium.
        suited["grpo.learning_rate"] /= 4
    suited |= _FOR_MIXED_PLAY | _TO_SETTLE
    return suited | _FINE_LOGITS if settings.backend == "cpu" else suited


def _chooses_among_moves(game: Game, traits: Traits) -> bool:
    """Return whether the model can be trained to choose among the game's legal moves.

    Moves drawn from `random` are not enough if the game has its own teacher, which may know answers
    that `random` never gives.
    """
    if traits.legal_moves == "drawn":
        return game.demonstration(0) == scripted_demonstration(game, 0)
    return traits.legal_moves == "listed"


def _optimizer(play: GRPO, size: _Size) -> dict[str, Any]:
    if "optimizer" in play.model_fields_set and play.optimizer == "adamw":
        return {"grpo.learning_rate": size.learning_rate / _MUON_RATE_FACTOR}
    return {
        "grpo.optimizer": "muon",
        "grpo.momentum": 0.8,
        "grpo.learning_rate": size.learning_rate,
    }


def _final_games(traits: Traits, size: _Size) -> int:
    # Luck hides a small gain, and the matches of a small game are cheap to play.
    if traits.is_zero_sum and traits.hides_something and traits.is_small:
        return 4 * size.final_games
    tokens = size.final_games * traits.tokens[-1] / len(traits.tokens)
    is_costly = tokens > _FINAL_SHARE * size.steps * size.tokens
    return size.final_games // 2 if is_costly else size.final_games


def _for_legal_moves(traits: Traits, size: _Size, settings: Settings) -> dict[str, Any]:
    matches = min(bisect_left(traits.tokens, size.tokens) + 1, len(traits.tokens))
    positions = min(matches * traits.turns_a_match, 40)
    turns = positions * traits.moves_a_turn * (traits.turns_a_match + 1) / 2
    playouts = min(_PLAYOUT_TURNS / turns, traits.luck / _NOISE_LEFT, _MOST_PLAYOUTS)
    suited = {
        "grpo.legal_moves": traits.legal_moves,
        "grpo.steps": size.steps,
        "grpo.groups": max(round(matches / 2), 2),
        "grpo.group_size": 2,
        "grpo.playouts": max(0 if traits.waits else int(playouts), _FEWEST_PLAYOUTS),
        "grpo.schedule": "linear",
        "grpo.entropy_weight": 0.2,
        "grpo.eval_every": size.steps // 6,
    }
    if not settings.thinking:
        suited["max_answer_tokens"] = traits.longest_move + 2
    return suited
