"""Prefix trees on a GPU, through the FlexAttention hook in Unsloth's attention layers.

Unsloth made the hook for one prompt and its answers. We pass it the block mask of a whole tree.
That must prove itself on the user's card, since no test suite can see that card.
"""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from playtune.models.backends.base import BySample, Scorer
from playtune.models.backends.upstream import internal
from playtune.models.prefix_tree.head import answer_logprobs
from playtune.models.prefix_tree.tree import PrefixTree, plan_whole_trees, sees, tree_size
from playtune.models.samples import Sample
from playtune.utils.errors import first_line

_BLOCK = 128  # the compiled backward pass needs a multiple
GRADIENT_TOLERANCE = 0.1  # two 16-bit kernels against each other
_LARGEST_USEFUL_TREE = 0.8  # of the samples' tokens
_FP16_HEADROOM = 64  # the loss scaler starts high enough to overflow


class UnslothTreeScorer(Scorer):
    def __init__(self, trainer: Any, budget: int) -> None:
        self._trainer, self._budget = trainer, budget

    def passes(self, samples: Sequence[Sample], temperature: float) -> Iterator[BySample]:
        head = self._trainer.model.get_output_embeddings().weight
        for indices in plan_whole_trees(samples, self._budget):
            own = [samples[index] for index in indices]
            tree = PrefixTree([sample.inputs for sample in own])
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


class _Result(NamedTuple):
    gradient: torch.Tensor
    seconds: float


@dataclass
class SharingOnTrial(Scorer):
    """Scores both ways at a stage's first step with something to share, and keeps the winner."""

    trainer: Any
    plain: Scorer
    shared: Scorer
    budget: int
    say: Callable[[str], None]
    clock: Callable[[], float] = time.perf_counter
    passed: bool | None = None
    _has_won_before: bool = False

    def state_dict(self) -> bool | None:
        return (self._has_won_before or None) if self.passed is None else self.passed

    def load_state_dict(self, passed: bool | None) -> None:
        """A resumed stage keeps to its way. The card may be another, so trees must still work."""
        self.passed, self._has_won_before = (None, True) if passed else (passed, False)

    def passes(self, samples: Sequence[Sample], temperature: float) -> Iterator[BySample]:
        return self._choose(samples, temperature).passes(samples, temperature)

    def logprobs(self, samples: Sequence[Sample], temperature: float) -> BySample:
        return self._choose(samples, temperature).logprobs(samples, temperature)

    def _choose(self, samples: Sequence[Sample], temperature: float) -> Scorer:
        inputs = [sample.inputs for sample in samples]
        if tree_size(inputs) > _LARGEST_USEFUL_TREE * sum(map(len, inputs)):
            return self.plain
        if self.passed is None:
            self.passed, seen = self._trial(samples, temperature)
            gc.collect()  # a failed pass leaves its tensors in a cycle with the traceback
            self.say(f"  Prefix sharing is {'on' if self.passed else 'off'}: {seen}.")
        return self.shared if self.passed else self.plain

    def _trial(self, samples: Sequence[Sample], temperature: float) -> tuple[bool, str]:
        indices = max(plan_whole_trees(samples, self.budget), key=len)
        fullest = [samples[index] for index in indices]
        plain = self._measure(self.plain, fullest, temperature)
        try:
            # Unsloth hides a failed compilation, and attention would then be quadratic.
            with torch._dynamo.config.patch(suppress_errors=False):
                shared = self._measure(self.shared, fullest, temperature)
        except Exception as error:
            return False, f"it failed ({type(error).__name__}: {first_line(error)})"
        gap = float((shared.gradient - plain.gradient).norm() / plain.gradient.norm())
        speed = plain.seconds / shared.seconds
        seen = f"its gradient is {gap:.1%} from the plain one, at {speed:.2f} times the speed"
        return gap < GRADIENT_TOLERANCE and (speed > 1 or self._has_won_before), seen

    def _measure(self, scorer: Scorer, samples: Sequence[Sample], temperature: float) -> _Result:
        self._gradient(scorer, samples, temperature)  # compiles the kernels
        began = self.clock()
        return _Result(self._gradient(scorer, samples, temperature), self.clock() - began)

    def _gradient(
        self, scorer: Scorer, samples: Sequence[Sample], temperature: float
    ) -> torch.Tensor:
        """Of the log-likelihood. Advantages would cancel, and leave mostly rounding to compare."""
        model, scale = (
            self.trainer.model,
            _FP16_HEADROOM * sum(len(sample.answer) for sample in samples),
        )
        try:
            for scored in scorer.passes(samples, temperature):
                self.trainer.accelerator.backward(torch.cat(list(scored.values())).sum() / scale)
            found = [each.grad.flatten() for each in model.parameters() if each.requires_grad]
            gradient = torch.cat(found).float()
            gradient[0].item()  # waits for the GPU
            return gradient
        finally:
            model.zero_grad()
