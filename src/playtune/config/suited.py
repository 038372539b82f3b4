"""The settings that suit a game, for a recipe that names no stages.

docs/algorithms.md gives the reason for each.
"""

from bisect import bisect_left
from typing import Any, NamedTuple

from playtune.config.settings import GRPO, SFT, Settings
from playtune.games.loading import load_guarded_game
from playtune.games.loop import scripted_demonstration
from playtune.games.traits import Traits, traits_of
from playtune.games.types import EXPERT, RANDOM, SELF, Game

SUITED = (SFT(), GRPO(name="play", rewards=["payoffs"]))

_PLAYOUT_TURNS = 12_000  # in a step on a CPU
_FEWEST_PLAYOUTS, _MOST_PLAYOUTS = 2, 32
_MUONS_RATE = 6  # as a multiple of AdamW's
_FINAL_SHARE = 1 / 3  # of training's tokens. The model and its start each read the final games.
_NOISE_LEFT = 1 / 50  # of one playout's variance
# Playouts would value the moves against a random opponent, and momentum would circle.
_FOR_MIXED_PLAY: dict[str, Any] = {"eval_temperature": 1, "grpo.playouts": 0, "grpo.momentum": None}
_TO_SETTLE: dict[str, Any] = {
    "grpo.entropy_weight": 0.0,
    "grpo.schedule": "cosine",  # its long, low end lets the circling die down
    "grpo.kl_weight": 0.2,
    "grpo.kl_reference": "uniform",
    "grpo.kl_renew_every": 50,
}
# Logits in 16 bits move in steps of up to a quarter, which is too coarse to bluff with.
_FINE_LOGITS = {"cpu_precision": "fp32", "export_precision": "fp32"}


class _Size(NamedTuple):
    steps: int
    tokens: int
    """How many a step's positions may have."""
    learning_rate: float
    final_games: int


_SIZES = {
    "smoke": _Size(40, 500, 2e-2, 64),
    "cpu": _Size(300, 1000, 3e-3, 1024),
    "t4": _Size(300, 2000, 5e-4, 1024),
}
_ON_A_LARGE_GPU = _Size(300, 8000, 5e-4, 1024)


def suited_settings(settings: Settings) -> dict[str, Any]:
    """Return the suited settings by their `--set` keys, fitted to any method already chosen."""
    game = load_guarded_game(
        settings.game_file,
        settings.game,
        settings.code_timeout,
        settings.given,
        settings.scoring_rewards,
        settings.group_rows,
    )
    traits = traits_of(game)
    sft, play = settings.stages
    assert isinstance(sft, SFT) and isinstance(play, GRPO)
    found: dict[str, Any] = {"grpo.estimator": "position"}
    if traits and play.legal_moves != "off" and _chooses_among_moves(game, traits):
        size = _SIZES.get(settings.profile, _ON_A_LARGE_GPU)
        found |= _for_legal_moves(traits, size, settings) | _optimizer(play, size)
    needs_none = "grpo.legal_moves" in found or game.demonstration(0) is None
    if needs_none and not (sft.teacher or sft.traces):
        found["sft.steps"] = 0
    if game.seats == 1:
        return found
    if not (traits and traits.is_zero_sum):
        # Self-play alone would learn to defect, so it trains against those that it is judged by.
        judges = [name for name in game.evaluation_opponents() if name != EXPERT]
        return found | _FOR_MIXED_PLAY | {"grpo.opponents": judges or [SELF]}
    if not traits.hides_something:  # a blunder of `random` misleads nobody, and opens new positions
        return found | {"grpo.opponents": [SELF, RANDOM]}
    if "grpo.learning_rate" in found:  # large steps circle around an equilibrium
        found["grpo.learning_rate"] /= 4
    if traits.is_small and "final_games" in found:  # luck hides a small edge, and games are cheap
        found["final_games"] *= 4
    found |= _FOR_MIXED_PLAY | _TO_SETTLE
    return found | _FINE_LOGITS if settings.backend == "cpu" else found


def _chooses_among_moves(game: Game, traits: Traits) -> bool:
    """A teacher of the game's own may know answers that `random` never gives."""
    if traits.legal_moves == "drawn":
        return game.demonstration(0) == scripted_demonstration(game, 0)
    return traits.legal_moves == "listed"


def _optimizer(play: GRPO, size: _Size) -> dict[str, Any]:
    if "optimizer" in play.model_fields_set and play.optimizer == "adamw":
        return {"grpo.learning_rate": size.learning_rate / _MUONS_RATE}
    return {
        "grpo.optimizer": "muon",
        "grpo.momentum": 0.8,
        "grpo.learning_rate": size.learning_rate,
    }


def _for_legal_moves(traits: Traits, size: _Size, settings: Settings) -> dict[str, Any]:
    matches = min(bisect_left(traits.tokens, size.tokens) + 1, len(traits.tokens))
    positions = min(matches * traits.turns_a_match, 40)
    turns = positions * traits.moves_a_turn * (traits.turns_a_match + 1) / 2
    playouts = min(_PLAYOUT_TURNS / turns, traits.luck / _NOISE_LEFT, _MOST_PLAYOUTS)
    final_tokens = size.final_games * traits.tokens[-1] / len(traits.tokens)
    is_costly = final_tokens > _FINAL_SHARE * size.steps * size.tokens
    found = {
        "final_games": size.final_games // 2 if is_costly else size.final_games,
        "grpo.legal_moves": traits.legal_moves,
        "grpo.steps": size.steps,
        "grpo.groups": max(round(matches / 2), 2),
        "grpo.group_size": 2,
        "grpo.playouts": max(int(playouts), _FEWEST_PLAYOUTS),
        "grpo.schedule": "linear",
        "grpo.entropy_weight": 0.2,
        "grpo.eval_every": size.steps // 6,
    }
    if not settings.thinking:
        found["max_answer_tokens"] = traits.longest_move + 2
    return found
