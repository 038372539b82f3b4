"""The cache of answers that are being decoded together. Each distinct answer has a lane."""

from collections.abc import Sequence
from typing import Any

import torch

from playtune.sharing.attention import KeysAndValues, additive_mask, flash, hidden_states
from playtune.sharing.tree import PrefixTree, sees


class Lanes:
    """A lane holds only its answer's keys and values. All read the one copy of the prompts'."""

    def __init__(
        self, tree: PrefixTree, prompts: KeysAndValues, ends: torch.Tensor, shape: tuple[int, int]
    ) -> None:
        """Starts with a lane at each of the nodes `ends`. `shape` is the most lanes and tokens."""
        heads, _, width = prompts[0][0].shape
        self._prompts = prompts
        self._answers = [keys.new_empty(2, shape[0], heads, shape[1], width) for keys, _ in prompts]
        visible = sees(ends[:, None], torch.arange(len(tree)), tree.ends)
        self._masks = additive_mask(visible, prompts[0][0].dtype)
        self._depths = tree.depths[ends]
        self._length = 0

    def advance(
        self, model: Any, steps: Sequence[tuple[int, int]]
    ) -> tuple[list[int], torch.Tensor]:
        """Each step is a lane and its next token. A lane forks with two steps, and ends with none.

        Returns each step's new lane, and the hidden states by lane.
        """
        places = _places([lane for lane, _ in steps])
        by_place = [step for _, step in sorted(zip(places, steps, strict=True))]
        parents, tokens = torch.tensor(by_place).T
        [moved] = torch.where(parents != torch.arange(len(parents)))
        if len(moved) and self._length:
            for cache in self._answers:
                cache[:, moved, :, : self._length] = cache[:, parents[moved], :, : self._length]
        self._masks, self._depths = self._masks[parents], self._depths[parents] + 1
        self._length += 1
        return places, hidden_states(model, tokens, self._depths, self._attention)

    def _attention(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        heads, lanes, width = keys.shape
        own_keys, own_values = self._answers[layer][:, :lanes, :, : self._length]
        own_keys[:, :, -1], own_values[:, :, -1] = keys.transpose(0, 1), values.transpose(0, 1)
        prompt = [each[None] for each in self._prompts[layer]]
        on_prompt, prompt_total = flash(queries[None], *prompt, attn_mask=self._masks, scale=scale)
        # The query heads that share a key head take the place of a lane's tokens.
        by_lane = queries.transpose(0, 1).reshape(lanes, heads, -1, width)
        on_own, own_total = flash(by_lane, own_keys, own_values, scale=scale)
        # The two softmaxes become one when each is weighted by its sum.
        own_share = (own_total.flatten(1) - prompt_total[0].T).sigmoid()[..., None]
        return torch.lerp(
            on_prompt[0].transpose(0, 1), on_own.flatten(1, 2), own_share.to(keys.dtype)
        )


def _places(parents: Sequence[int]) -> list[int]:
    """A different lane below `len(parents)` for each. It is the parent's own wherever possible."""
    staying = {parent: index for index, parent in enumerate(parents) if parent < len(parents)}
    free = (lane for lane in range(len(parents)) if lane not in staying)
    return [
        parent if staying.get(parent) == index else next(free)
        for index, parent in enumerate(parents)
    ]
