"""Runs `playtune eval`, which plays the held-out games with a run, an adapter or a model."""

import sys

from playtune import main

if __name__ == "__main__":
    sys.argv.insert(1, "eval")
    main()
