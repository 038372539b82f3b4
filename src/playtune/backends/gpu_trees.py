"""Prefix trees on a GPU, through the FlexAttention hook in Unsloth's attention layers.

Unsloth made the hook for one prompt and its answers. We pass it the block mask of a whole tree.
"""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from playtune.backends.scorer import ByRow, TreeScorer
from playtune.backends.upstream import internal
from playtune.model.rows import Row
from playtune.sharing.head import answer_logprobs
from playtune.sharing.passes import plan_whole_trees
from playtune.sharing.tree import PrefixTree, sees

_BLOCK = 128  # the compiled backward pass needs a multiple


class UnslothTreeScorer(TreeScorer):
    def __init__(self, trainer: Any, budget: int) -> None:
        self._trainer, self._budget = trainer, budget

    def passes(self, rows: Sequence[Row], temperature: float) -> Iterator[ByRow]:
        head = self._trainer.model.get_output_embeddings().weight
        for indices in plan_whole_trees(rows, self._budget):
            own = [rows[index] for index in indices]
            tree = PrefixTree([row.inputs for row in own])
            logprobs = answer_logprobs(head, self._hidden_states(tree), tree, own, temperature)
            yield dict(zip(indices, logprobs, strict=True))

    def _hidden_states(self, tree: PrefixTree) -> torch.Tensor:
        _teach_unsloth_trees()
        model = self._trainer.model
        layout = _TreeLayout(tree, model.device)
        with (
            patch.dict(os.environ, UNSLOTH_RETURN_HIDDEN_STATES="1"),
            self._trainer.accelerator.autocast(),
        ):
            hidden: torch.Tensor = model(
                input_ids=tree.tokens[None].to(model.device),
                position_ids=tree.depths[None].to(model.device),
                prefix_seg_info=layout,
                use_cache=False,
            ).logits[0]
        if not layout.was_used:  # the answers would have read each other
            raise RuntimeError("Unsloth's attention has no hook for it in this kind of model")
        return hidden


class _TreeLayout:
    """Stands in for Unsloth's `PrefixSegInfo`, whose kernel reads `T` and `T_pad`."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.T, self.T_pad = len(tree), -(-len(tree) // _BLOCK) * _BLOCK
        self.was_used = False
        # Each padding token is a tree of its own.
        ends = torch.cat([tree.ends, torch.arange(self.T, self.T_pad) + 1]).to(device)

        def allowed(_: Any, __: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return sees(query, key, ends)

        self.mask: BlockMask = _mask_builder()(allowed, 1, None, self.T_pad, self.T_pad, device)


@cache
def _mask_builder() -> Any:
    """Compiled, so that it never holds a mask of tokens by tokens."""
    return torch.compile(create_block_mask, dynamic=True)


@cache
def _teach_unsloth_trees() -> None:
    """For good, since checkpointed layers ask for the mask again in the backward pass."""
    kernel = internal("unsloth.utils.prefix_grouper_kernel")
    usual = internal("unsloth.utils.prefix_grouper_kernel:get_block_mask", "seg")

    def get_block_mask(layout: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(layout, _TreeLayout):
            return usual(layout, *arguments, **keywords)
        layout.was_used = True
        return layout.mask

    kernel.get_block_mask = get_block_mask
