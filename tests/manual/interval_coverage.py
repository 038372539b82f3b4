"""Simulates how often the 95% interval holds the truth.

bash run.sh python tests/manual/interval_coverage.py

Scores are shaped like the portfolio game's: a player reads a wording rightly or misreads it, and
the games of one wording differ only by a little market luck.
"""

import numpy as np

from playtune.evaluation.intervals import interval

READ, MISREAD, LUCK = 0.45, -0.15, 0.05
WORDINGS, GAMES_PER_WORDING = 64, 4


def simulate(
    ours: float, theirs: float, trials: int, by_wording: bool = True
) -> tuple[float, float]:
    """For players who read these shares of wordings: intervals that hold, and that flatter."""
    rng = np.random.default_rng(0)
    truth = (ours - theirs) * (READ - MISREAD)
    units = np.arange(WORDINGS * GAMES_PER_WORDING) // (GAMES_PER_WORDING if by_wording else 1)
    holding = flattering = 0
    for _ in range(trials):
        means = np.where(rng.random((WORDINGS, 2)) < (ours, theirs), READ, MISREAD)
        scores = rng.normal(means.repeat(GAMES_PER_WORDING, axis=0), LUCK)
        span = interval(zip(units.tolist(), (scores[:, 0] - scores[:, 1]).tolist(), strict=True))
        assert span["lo"] is not None and span["hi"] is not None
        holding += span["lo"] <= truth <= span["hi"]
        flattering += span["lo"] > truth
    return holding / trials, flattering / trials


if __name__ == "__main__":
    print("we read  they read  coverage  too high  coverage if games were the units")
    for ours, theirs in [(0.4, 0.4), (0.95, 0.95), (0.6, 0.4), (0.95, 0.4), (0.8, 0), (0.95, 0)]:
        holding, flattering = simulate(ours, theirs, trials=10_000)
        naive, _ = simulate(ours, theirs, trials=10_000, by_wording=False)
        print(f"{ours:7.0%}  {theirs:9.0%}  {holding:8.1%}  {flattering:8.1%}  {naive:8.1%}")
