"""Simulates how often the 95% interval holds the truth: bash run.sh python eval/coverage.py

Scores are shaped like the portfolio game's: a wording is either read rightly or misread, and
its games differ only by a little market luck.
"""

import numpy as np

from playtune.evaluation.intervals import interval

READ, MISREAD, LUCK = 0.45, -0.15, 0.05
GAMES_PER_WORDING = 4


def coverage(wordings: int, read_rate: float, by_wording: bool, trials: int) -> float:
    dice = np.random.default_rng(0)
    truth = read_rate * READ + (1 - read_rate) * MISREAD
    hits = 0
    for _ in range(trials):
        means = np.where(dice.random(wordings) < read_rate, READ, MISREAD)
        scores = dice.normal(means.repeat(GAMES_PER_WORDING), LUCK)
        units = np.arange(len(scores)) // (GAMES_PER_WORDING if by_wording else 1)
        span = interval(zip(units.tolist(), scores.tolist(), strict=True))
        assert span["lo"] is not None and span["hi"] is not None
        hits += span["lo"] <= truth <= span["hi"]
    return hits / trials


if __name__ == "__main__":
    print("wordings  read rightly  by wording  by game (wrong)")
    for wordings in (32, 64, 144):
        for rate in (0.5, 0.8, 0.95):
            ours, naive = (coverage(wordings, rate, by, trials=10_000) for by in (True, False))
            print(f"{wordings:8}  {rate:12.0%}  {ours:10.1%}  {naive:15.1%}")
