"""Runs `playtune compare`, which compares runs game by game."""

import sys

from playtune import main

if __name__ == "__main__":
    sys.argv.insert(1, "compare")
    main()
