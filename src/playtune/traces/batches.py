"""The traces of an SFT stage, in the order and the batches in which it learns them."""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path

from playtune.config.settings import SFT
from playtune.errors import BadInput
from playtune.games.types import Game
from playtune.model.chat import Chat
from playtune.model.rows import Row
from playtune.seeds import derive_seed
from playtune.traces.files import read_traces
from playtune.traces.forms import Trace, parse_trace
from playtune.traces.rows import trace_rows

MAX_TRACES = 1_000_000


def stage_traces(stage: SFT, game: Game, run_seed: int) -> list[Trace]:
    """In training order: a file's traces shuffled anew for each pass, or fresh demonstrations."""
    count, seed = stage.steps * stage.batch_size, derive_seed(run_seed, stage.name)
    if count > MAX_TRACES:
        raise BadInput(f"{stage.name}.steps times batch_size is over {MAX_TRACES:,}. Lower either.")
    if stage.traces:
        traces, dice = read_traces(Path(stage.traces)), random.Random(seed)
        passes = -(-count // len(traces))
        return [trace for _ in range(passes) for trace in dice.sample(traces, len(traces))]
    traces = []
    for number in range(count):
        if (messages := game.demonstration(seed + number)) is None:
            raise BadInput("This game has no teacher. Pass --traces FILE or --skip-sft.")
        traces.append(parse_trace(f"the teacher's trace {number + 1}", messages))
    return traces


def batches(stage: SFT, traces: Sequence[Trace], chat: Chat, context: int) -> list[list[Row]]:
    """One batch a step. Traces that the steps never reach are checked too."""
    distinct = {trace.origin: trace for trace in traces}
    rows = {origin: trace_rows(trace, chat, context) for origin, trace in distinct.items()}
    ordered = (rows[trace.origin] for trace in traces)
    return [
        [row for own in itertools.islice(ordered, stage.batch_size) for row in own]
        for _ in range(stage.steps)
    ]
