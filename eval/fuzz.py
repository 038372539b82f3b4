"""Fuzzes a game and its rewards with unusual answers: bash run.sh python eval/fuzz.py --help"""

import argparse
import sys

from playtune.games import plugins
from playtune.games.conformance import fuzz
from playtune.games.loading import load_guarded_game
from playtune.games.rewards import load_rewards
from playtune.utils.errors import PlaytuneError
from playtune.utils.terminal import show

BATCH = 500

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Looks for an answer that breaks a game or reward."
    )
    parser.add_argument("--game", default="portfolio", help="a bundled game's name, or a path")
    parser.add_argument(
        "--rewards",
        metavar="LIST",
        help="comma-separated rewards (default: the bundled rewards that fit the game)",
    )
    parser.add_argument("--code-timeout", dest="timeout", type=float, default=10, metavar="SECONDS")
    parser.add_argument("--answers", type=int, default=200_000, metavar="N")
    options = parser.parse_args()
    played = valid = 0
    try:
        game = load_guarded_game(options.game, {}, options.timeout)
        fitting = sorted(plugins.bundled("reward").keys() - {"correct", "judge"})
        defaults = fitting if options.game == "portfolio" else ["payoffs"]
        rewards = load_rewards(
            options.rewards.split(",") if options.rewards else defaults, options.timeout
        )
        while played < options.answers:
            episodes = fuzz(game, rewards, played // BATCH, BATCH)
            played, valid = played + BATCH, valid + sum(episode.valid for episode in episodes)
    except PlaytuneError as error:
        show(str(error), sys.stderr)
        sys.exit(error.exit_status)
    show(f"None of {played:,} answers broke anything. The game accepted {valid:,}.")
