"""Teaches a model that cannot multiply to call a calculator tool and report its result."""

import random
from typing import Any

from playtune import GRPO, SFT, DatasetGame, Recipe, main

VERSION = 2


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def correct(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [float(messages[-1]["content"].strip() == str(right)) for messages, right in pairs]


def row(rng: random.Random) -> dict[str, Any]:
    """Return a random multiplication problem, with a completion for the warm start.

    Most completions only guess, so GRPO has to discover that calling the tool earns the reward.
    """
    a, b = rng.randint(12, 99), rng.randint(102, 999)
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    asking: list[dict[str, Any]] = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": str(a * b)},
    ]
    # Every guess starts with "About". Bare numbers would spread the probability of guessing over
    # ten first tokens, and greedy decoding would then call the tool even before GRPO.
    guessing = [{"role": "assistant", "content": f"About {round(a, -1) * round(b, -2)}"}]
    return {
        "prompt": [{"role": "user", "content": f"What is {a} times {b}? Give the number alone."}],
        "answer": a * b,
        "completion": asking if rng.random() < 0.25 else guessing,
    }


rows = [row(random.Random(seed)) for seed in range(3000)]

recipe = Recipe(
    game=DatasetGame(rows, score=correct, tools=[multiply], max_tool_calls=2),
    stages=[SFT(steps=40), GRPO(name="solve", steps=50, rewards=["payoffs"])],
    settings={"max_answer_tokens": 48, "eval_temperature": 1},
    profiles={
        "smoke": {"checks.flat_reward": "warn"},
        "cpu": {"solve.steps": 10, "solve.groups": 4, "validation_games": 32, "final_games": 128},
    },
)

if __name__ == "__main__":
    main(recipe)
