"""Sampling on a prefix tree. Rows that agree so far are decoded once; finished ones drop out."""

import random
from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers import DynamicCache

from playtune.errors import Stopped
from playtune.model.rows import Ids, Request
from playtune.model.tree import PrefixTree


@torch.no_grad()
def decode(
    model: Any,
    requests: Sequence[Request],
    max_tokens: int,
    temperature: float,
    stop_ids: Collection[int],
) -> list[Ids]:
    """An answer to each request, with its stop token if it ended. Temperature 0 is greedy."""
    tree, cache = PrefixTree(), DynamicCache()
    tips = {row: tree.add(request.prompt)[-1] for row, request in enumerate(requests)}
    # Each request has its own dice, so that its answer does not depend on its neighbours.
    dice = [random.Random(request.seed) for request in requests]
    answers: list[list[int]] = [[] for _ in requests]
    while tips:
        nodes = sorted(set(tips.values()))
        choices = dict(
            zip(nodes, _odds(tree.logits(model, nodes, cache), temperature), strict=True)
        )
        children: dict[tuple[int, int], int] = {}
        for row, node in list(tips.items()):
            token = _draw(choices[node], dice[row]) if temperature else int(choices[node].argmax())
            answers[row].append(token)
            if token in stop_ids or len(answers[row]) == max_tokens:
                del tips[row]
                continue
            # Never a node of an earlier pass, as when one prompt extends another: its logits
            # were not kept.
            if (node, token) not in children:
                children[node, token] = tree.sprout(token, node)
            tips[row] = children[node, token]
    return [tuple(answer) for answer in answers]


def _odds(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    """Cumulative probabilities, or the logits themselves for greedy decoding."""
    if not logits.isfinite().all():
        raise Stopped("The model's outputs are no longer finite. Lower the learning rate.")
    if not temperature:
        return logits
    return (logits / temperature).softmax(dim=-1).cumsum(dim=-1, dtype=torch.float64)


def _draw(cumulative: torch.Tensor, dice: random.Random) -> int:
    return int(torch.searchsorted(cumulative, dice.random() * cumulative[-1], right=True))
