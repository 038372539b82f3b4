"""Trains each arm on several seeds, and compares them, as `playtune ablate` does."""

import sys

from playtune import main

if __name__ == "__main__":
    sys.argv.insert(1, "ablate")
    main()
