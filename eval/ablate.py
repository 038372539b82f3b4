"""Runs `playtune ablate`, which trains each arm on several seeds and compares the arms."""

import sys

from playtune import main

if __name__ == "__main__":
    sys.argv.insert(1, "ablate")
    main()
