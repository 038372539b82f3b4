"""Teaches a model to write small Python functions, which are tested in the sandbox.

A problem combines a filter, a change and a summary of a list. The warm start shows each of those
parts alone, and GRPO has to learn to combine them. Every final problem is a new combination.
"""

import random
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from playtune import GRPO, SFT, DatasetGame, Recipe, main


class Part(NamedTuple):
    words: str
    code: str
    function: Callable[[Any], Any]


FILTERS = [
    Part("", "", lambda x: True),
    Part("Keep the even numbers.", " if x % 2 == 0", lambda x: x % 2 == 0),
    Part("Keep the odd numbers.", " if x % 2 == 1", lambda x: x % 2 == 1),
    Part("Keep the positive numbers.", " if x > 0", lambda x: x > 0),
    Part("Keep the negative numbers.", " if x < 0", lambda x: x < 0),
    Part("Keep the multiples of 3.", " if x % 3 == 0", lambda x: x % 3 == 0),
    Part("Keep the numbers above 4.", " if x > 4", lambda x: x > 4),
    Part("Keep the numbers below 7.", " if x < 7", lambda x: x < 7),
    Part("Drop the even numbers.", " if x % 2 != 0", lambda x: x % 2 != 0),
    Part("Drop the negative numbers.", " if x >= 0", lambda x: x >= 0),
    Part("Drop the multiples of 5.", " if x % 5 != 0", lambda x: x % 5 != 0),
    Part("Drop the zeros.", " if x != 0", lambda x: x != 0),
]
CHANGES = [
    Part("", "x", lambda x: x),
    Part("Square each number.", "x ** 2", lambda x: x**2),
    Part("Cube each number.", "x ** 3", lambda x: x**3),
    Part("Double each number.", "x * 2", lambda x: x * 2),
    Part("Triple each number.", "x * 3", lambda x: x * 3),
    Part("Halve each number.", "x / 2", lambda x: x / 2),
    Part("Negate each number.", "-x", lambda x: -x),
    Part("Add 1 to each number.", "x + 1", lambda x: x + 1),
    Part("Subtract 5 from each number.", "x - 5", lambda x: x - 5),
    Part("Take the absolute values.", "abs(x)", abs),
]
SUMMARIES = [
    Part("Return the list.", "{}", list),
    Part("Return the sum.", "sum({})", sum),
    Part("Return the largest.", "max({})", max),
    Part("Return the smallest.", "min({})", min),
    Part("Return them sorted.", "sorted({})", sorted),
    Part("Return them reversed.", "{}[::-1]", lambda xs: xs[::-1]),
    Part("Return the first.", "{}[0]", lambda xs: xs[0]),
    Part("Return the last.", "{}[-1]", lambda xs: xs[-1]),
    Part("Return them as a set.", "set({})", set),
]


def problem(keep: Part, change: Part, summary: Part) -> dict[str, Any]:
    steps = " ".join(part.words for part in (keep, change, summary) if part.words)
    rng, tests = random.Random(steps), list[str]()
    while len(tests) < 12:
        numbers = rng.choices(range(-9, 13), k=rng.randint(3, 7))
        if kept := [change.function(x) for x in numbers if keep.function(x)]:
            tests.append(f"assert f({numbers}) == {summary.function(kept)}")
    return {"prompt": f"Write f(xs) in Python for a list of integers. {steps}", "tests": tests}


def trace(keep: Part, change: Part, summary: Part) -> dict[str, Any]:
    result = summary.code.format(f"[{change.code} for x in xs{keep.code}]")
    prompt = problem(keep, change, summary)["prompt"]
    return {"prompt": prompt, "completion": f"def f(xs):\n    return {result}"}


PLAIN = FILTERS[0], CHANGES[0], SUMMARIES[0]
traces, problems = [], []
for parts in product(FILTERS, CHANGES, SUMMARIES):
    if sum(part not in PLAIN for part in parts) <= 1:
        traces.append(trace(*parts))
    else:
        problems.append(problem(*parts))

recipe = Recipe(
    game=DatasetGame(problems, score="passes_tests"),
    stages=[SFT(steps=16, traces=traces), GRPO(name="solve", steps=30, rewards=["payoffs"])],
    settings={"max_answer_tokens": 48},
    profiles={
        "smoke": {"checks.flat_reward": "warn", "checks.identical_samples": "warn"},
        "cpu": {
            "solve.groups": 6,
            "solve.group_size": 6,
            "validation_games": 48,
            "final_games": 100,
        },
    },
)

if __name__ == "__main__":
    main(recipe)
