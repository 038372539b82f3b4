"""Compares runs, game by game, as `playtune compare` does."""

import sys

from playtune import main

if __name__ == "__main__":
    sys.argv.insert(1, "compare")
    main()
