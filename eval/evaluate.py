"""Plays the held-out games with a run, an adapter or a model, as `playtune eval` does."""

import sys

from playtune import main

if __name__ == "__main__":
    sys.argv.insert(1, "eval")
    main()
