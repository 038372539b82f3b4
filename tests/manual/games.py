"""Trains a game of docs/benchmarks.md, and prints its result with the model's work.

    bash run.sh python tests/manual/games.py kuhn_poker --seed 0
    bash run.sh python tests/manual/games.py kuhn_poker --seed 0 --plain WORK

`--plain` trains by plain GRPO, until the model has done that much work. A token that it reads
counts 1, and one that it trains on counts 2. The warm start and the evaluations are not counted.
"""

import argparse
import time

import torch

import playtune
from playtune.training.grpo import GameGRPOTrainer

GAMES = {
    "kuhn_poker": ("kuhn_poker", {}),
    "tictactoe": ("tictactoe_selfplay", {}),
    "frozen_lake": ("frozen_lake", {}),
    "easy_lock": ("lock", {"game.digits": 2, "game.tries": 2}),
    "portfolio": ("portfolio_quarterly", {}),
    "lock": ("lock", {}),
    "nim": ("openspiel", {"game.name": "nim"}),
    "leduc_poker": ("openspiel", {"game.name": "leduc_poker"}),
}
PLAIN = {
    "final_games": 1024,
    "max_answer_tokens": 12,
    "sft.steps": 40,
    "sft.batch_size": 32,
    "play.steps": 10_000,
    "play.legal_moves": "off",
    "play.eval_every": 50,
    "play.estimator": "group",
    "play.groups": 4,
    "play.group_size": 8,
    "play.momentum": 0.9,
    "play.kl_weight": 0,
    "play.kl_renew_every": 0,
}


class Work:
    """Counts it in every GRPO step, and ends the stage when the budget is spent."""

    def __init__(self, budget):
        self.done, training_step = 0, GameGRPOTrainer.training_step

        def counted(trainer, *arguments):
            with trainer.backend.model.get_input_embeddings().register_forward_hook(self.count):
                loss = training_step(trainer, *arguments)
            if budget and self.done >= budget:
                trainer.end_after_this_step()
            return loss

        GameGRPOTrainer.training_step = counted

    def count(self, _, inputs, __):
        self.done += inputs[0].numel() * (1 + torch.is_grad_enabled())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=GAMES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--profile", default="cpu")
    parser.add_argument("--plain", type=int, metavar="WORK")
    given, began = parser.parse_args(), time.monotonic()
    (recipe, settings), work = GAMES[given.game], Work(given.plain)
    settings |= PLAIN if given.plain else {}
    try:
        playtune.train(recipe, profile=given.profile, seed=given.seed, settings=settings)
    finally:
        minutes = (time.monotonic() - began) / 60
        print(f"Work {work.done:,}, in {minutes:.1f} minutes on {torch.get_num_threads()} threads.")
