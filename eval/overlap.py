"""Times a teacher's scoring before the student's pass, and in a thread beside it, on a CPU."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from playtune import load_recipe
from playtune.backends import import_stack, load_backend
from playtune.config.resolve import resolve
from playtune.distilling.readings import read
from playtune.distilling.tiles import Predictions, tiled_loss
from playtune.model.rows import Row

ROUNDS, ANSWERS, TOKENS = 5, 8, 48

if __name__ == "__main__":
    settings = resolve(load_recipe("distill_heal"), "distill_heal", "cpu")
    import_stack(settings, Path())
    student = load_backend(settings, Path())
    teacher = load_backend(settings.model_copy(update={"lora_rank": 0}), Path())
    teacher.model.requires_grad_(False)
    dice = random.Random(0)
    rows = [Row((5,) * 40, tuple(dice.sample(range(9, 9999), TOKENS))) for _ in range(ANSWERS)]

    def seconds(pool: ThreadPoolExecutor | None) -> float:
        began = time.perf_counter()
        if pool:
            scoring = pool.submit(read, teacher, None, rows)
        else:
            read(teacher, None, rows)
        for _, states in student.answer_states(rows):
            tiled_loss(
                Predictions(states, student.head), lambda _, odds: odds[:, 0].sum()
            ).backward()
        if pool:
            scoring.result()
        return time.perf_counter() - began

    with ThreadPoolExecutor(1) as pool:
        speedups = [seconds(None) / seconds(pool) for _ in range(ROUNDS + 1)][1:]
    print(
        f"Speedup from overlap: {median(speedups):.2f} ({min(speedups):.2f} to {max(speedups):.2f})"
    )
