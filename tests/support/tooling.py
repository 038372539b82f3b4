"""A tool and an environment, as TRL's users write them."""

import json

ROWS = [{"prompt": [{"role": "user", "content": f"Task {n}."}], "target": n} for n in range(30)]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


class Counter:
    def reset(self, target, **_):
        self.total, self.target = 0, target
        return f" Count to {target}"

    def add(self, amount: int) -> int:
        """Adds to the total.

        Args:
            amount: How much.
        """
        self.total += amount
        return self.total

    def get_reward(self):
        return float(self.total == self.target)
