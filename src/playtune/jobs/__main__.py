"""The entry point of a local job's process."""

import sys
from functools import partial

from playtune.jobs.worker import work
from playtune.utils.exits import own_the_process

own_the_process(partial(work, sys.argv[1]))
