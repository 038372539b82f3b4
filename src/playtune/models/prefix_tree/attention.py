"""Runs an unchanged transformers model with attention of our own, over a prefix tree on a CPU.

It goes in blocks, so that no mask spans the tree.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AttentionInterface

from playtune.models.prefix_tree.tree import PrefixTree, sees

Attention = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]
"""(layer, queries, keys, values, scale), each heads x tokens x width, to tokens x heads x width."""

KeysAndValues = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""For each layer."""

# The kernels behind `scaled_dot_product_attention`. They also give the log of the softmax's sum.
flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_BLOCK = 128
_Block = tuple[torch.Tensor, torch.Tensor]


def hidden_states(
    model: Any, tokens: torch.Tensor, positions: torch.Tensor, attention: Attention
) -> torch.Tensor:
    decoder = model.get_decoder()
    usual, decoder.config._attn_implementation = decoder.config._attn_implementation, "playtune"
    try:
        output = decoder(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attention
        )
    finally:
        decoder.config._attn_implementation = usual
    hidden: torch.Tensor = output.last_hidden_state[0]
    return hidden


def _attend(
    module: Any,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: None,
    scaling: float,
    attend: Attention,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return attend(module.layer_idx, queries[0], keys[0], values[0], scaling)[None], None


AttentionInterface.register("playtune", _attend)


def additive_mask(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(allowed, 0.0, -torch.inf).to(dtype)


def run_tree(
    model: Any, tree: PrefixTree, earlier: KeysAndValues, stop: int | None = None
) -> tuple[torch.Tensor, KeysAndValues]:
    """Runs the nodes that follow the `earlier` ones, up to `stop`.

    Returns their hidden states, and the keys and values of all nodes so far.
    """
    first, stop = earlier[0][0].shape[1] if earlier else 0, min(stop or len(tree), len(tree))
    blocks = [_block(tree, nodes, model.dtype) for nodes in torch.arange(first, stop).split(_BLOCK)]
    so_far = []

    def attention(
        layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        if earlier:
            keys = torch.cat([earlier[layer][0], keys], dim=1)
            values = torch.cat([earlier[layer][1], values], dim=1)
        so_far.append((keys, values))
        return _block_attention(queries, keys, values, blocks, scale)

    return hidden_states(model, tree.tokens[first:stop], tree.depths[first:stop], attention), so_far


def _block(tree: PrefixTree, nodes: torch.Tensor, dtype: torch.dtype) -> _Block:
    """The nodes that a run of nodes can see, and its mask over them.

    In depth-first order these are the run itself and the ancestors of its first node. So the cost
    of a token grows with its depth, and not with the size of the tree.
    """
    [visible] = torch.where(tree.ends[: nodes[-1] + 1] > nodes[0])
    return visible, additive_mask(sees(nodes[:, None], visible, tree.ends), dtype)


class _BlockAttention(torch.autograd.Function):
    """By hand, since autograd would keep every block's copy of the keys and values it sees."""

    @staticmethod
    def forward(
        context: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        blocks: Sequence[_Block],
        scale: float,
    ) -> torch.Tensor:
        outputs, totals = [], []
        for own, (visible, mask) in zip(queries.split(_BLOCK, dim=1), blocks, strict=True):
            seen = keys.index_select(1, visible)[None], values.index_select(1, visible)[None]
            output, total = flash(own[None], *seen, attn_mask=mask, scale=scale)
            outputs.append(output[0].transpose(0, 1))
            totals.append(total)
        output = torch.cat(outputs)
        context.save_for_backward(queries, keys, values, output, *totals)
        context.blocks, context.scale = blocks, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        queries, keys, values, output, *totals = context.saved_tensors
        by_head = gradient.transpose(0, 1), queries, output.transpose(0, 1)
        by_block = zip(*(each[None].split(_BLOCK, dim=2) for each in by_head), strict=True)
        for_queries, for_keys, for_values = [], torch.zeros_like(keys), torch.zeros_like(values)
        for (incoming, own, result), total, (visible, mask) in zip(
            by_block, totals, context.blocks, strict=True
        ):
            seen = keys.index_select(1, visible)[None], values.index_select(1, visible)[None]
            found = flash_backward(
                incoming, own, *seen, result, total, 0.0, False, attn_mask=mask, scale=context.scale
            )
            for_queries.append(found[0][0])
            for_keys.index_add_(1, visible, found[1][0])
            for_values.index_add_(1, visible, found[2][0])
        return torch.cat(for_queries, dim=1), for_keys, for_values, None, None


_block_attention: Callable[..., torch.Tensor] = _BlockAttention.apply
