"""Prefix trees on a GPU, through the FlexAttention hook in Unsloth's attention layers.

Unsloth made the hook for one prompt and its answers. playtune passes it the block mask of a whole
tree. No test suite can see the user's GPU, so `SharingOnTrial` checks the result there first.
"""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from playtune.models.backends.base import BySample, Scorer
from playtune.models.backends.device import in_compute_dtype
from playtune.models.backends.upstream import internal
from playtune.models.prefix_tree.head import Pass
from playtune.models.prefix_tree.tree import (
    PrefixTree,
    plan_whole_trees,
    predictors,
    sees,
    tree_size,
)
from playtune.models.samples import Sample
from playtune.utils.errors import first_line

_BLOCK = 128  # The compiled backward pass needs a length that is a multiple of this.
GRADIENT_TOLERANCE = 0.1  # The tolerance is wide because two different 16-bit kernels are compared.
_STATE_TOLERANCE = 0.05
# A tree is used only if it has at most this fraction of the samples' tokens.
_LARGEST_USEFUL_TREE = 0.8
# The loss is divided by this, since fp16's loss scale starts high enough to overflow.
_FP16_HEADROOM = 64


class UnslothTreeScorer(Scorer):
    def __init__(self, model: Any, budget: int) -> None:
        self._model, self._budget, self.head = model, budget, model.get_output_embeddings().weight

    def run(self, samples: Sequence[Sample]) -> Iterator[Pass]:
        for indices in plan_whole_trees(samples, self._budget):
            batch = [samples[index] for index in indices]
            tree = PrefixTree([sample.inputs for sample in batch])
            wanted, positions = (
                tensor.to(self._model.device) for tensor in predictors(tree, batch)
            )
            yield Pass(indices, self._hidden_states(tree)[wanted], positions)

    def _hidden_states(self, tree: PrefixTree) -> torch.Tensor:
        _teach_unsloth_trees()
        model = self._model
        layout = _TreeLayout(tree, model.device)
        with patch.dict(os.environ, UNSLOTH_RETURN_HIDDEN_STATES="1"), in_compute_dtype(model):
            hidden: torch.Tensor = model(
                input_ids=tree.tokens[None].to(model.device),
                position_ids=tree.depths[None].to(model.device),
                prefix_seg_info=layout,
                use_cache=False,
            ).logits[0]
        # Without the tree's mask, the answers would have attended to each other.
        if not layout.was_used:
            raise RuntimeError(
                "Unsloth's attention has no hook for prefix trees in this model type"
            )
        return hidden


class _TreeLayout:
    """Stands in for Unsloth's `PrefixSegInfo`, whose kernel reads `T` and `T_pad`."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.T, self.T_pad = len(tree), -(-len(tree) // _BLOCK) * _BLOCK
        self.was_used = False
        # Each padding token is a tree of its own, so it attends only to itself.
        ends = torch.cat([tree.ends, torch.arange(self.T, self.T_pad) + 1]).to(device)

        def allowed(_: Any, __: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return sees(query, key, ends)

        self.mask: BlockMask = _mask_builder()(allowed, 1, None, self.T_pad, self.T_pad, device)


@cache
def _mask_builder() -> Any:
    """Return a compiled `create_block_mask`, which never builds a full tokens x tokens mask."""
    return torch.compile(create_block_mask, dynamic=True)


@cache
def _teach_unsloth_trees() -> None:
    """Patch Unsloth's `get_block_mask` to accept a tree's layout.

    The patch is permanent, because with gradient checkpointing the layers ask for the mask again in
    the backward pass.
    """
    kernel = internal("unsloth.utils.prefix_grouper_kernel")
    usual = internal("unsloth.utils.prefix_grouper_kernel:get_block_mask", "seg")

    def get_block_mask(layout: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(layout, _TreeLayout):
            return usual(layout, *arguments, **keywords)
        layout.was_used = True
        return layout.mask

    kernel.get_block_mask = get_block_mask


def _is_worth_a_tree(samples: Sequence[Sample]) -> bool:
    inputs = [sample.inputs for sample in samples]
    return tree_size(inputs) <= _LARGEST_USEFUL_TREE * sum(map(len, inputs))


def _fullest_tree(samples: Sequence[Sample], budget: int) -> list[Sample]:
    return [samples[index] for index in max(plan_whole_trees(samples, budget), key=len)]


def _raising_compile_errors() -> Any:
    """Return a context in which a failed compilation raises an error.

    Unsloth suppresses such errors, and attention would then silently have quadratic cost.
    """
    return torch._dynamo.config.patch(suppress_errors=False)


class _Result(NamedTuple):
    gradient: torch.Tensor
    seconds: float


@dataclass
class SharingOnTrial(Scorer):
    """Compares prefix trees with plain scoring, and keeps the better of the two.

    The trial runs at a stage's first step that has prefixes to share. Trees win if they give the
    same gradient, within a tolerance, and are faster.

    A scorer without a trainer, such as a teacher's, computes no gradient. There, trees only have to
    give the same hidden states. That trial ignores speed, so that a resumed run chooses the same
    way.
    """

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
        """Restore the choice that the stage made before it was resumed.

        The GPU may be a different one, so trees that won before are checked again, but not for
        speed.
        """
        self.passed, self._has_won_before = (None, True) if passed else (passed, False)

    @property
    def head(self) -> torch.Tensor:  # type: ignore[override]
        return self.plain.head

    def run(self, samples: Sequence[Sample]) -> Iterator[Pass]:
        return self._choose(samples, 1.0).run(samples)

    def passes(self, samples: Sequence[Sample], temperature: float) -> Iterator[BySample]:
        return self._choose(samples, temperature).passes(samples, temperature)

    def logprobs(self, samples: Sequence[Sample], temperature: float) -> BySample:
        return self._choose(samples, temperature).logprobs(samples, temperature)

    def _choose(self, samples: Sequence[Sample], temperature: float) -> Scorer:
        if not _is_worth_a_tree(samples):
            return self.plain
        if self.passed is None and self.trainer is None:
            self.passed = self._states_agree(_fullest_tree(samples, self.budget))
        if self.passed is None:
            self.passed, outcome = self._trial(samples, temperature)
            # A failed pass leaves its tensors in a reference cycle with the traceback.
            gc.collect()
            self.say(f"  Prefix sharing is {'on' if self.passed else 'off'}: {outcome}.")
        return self.shared if self.passed else self.plain

    def _states_agree(self, samples: Sequence[Sample]) -> bool:
        def states(scorer: Scorer) -> torch.Tensor:
            by_sample = scorer.states_by_sample(samples)
            return torch.cat([by_sample[index] for index in sorted(by_sample)]).float()

        plain = states(self.plain)
        # The error is not shown here, since the stage's own trial reports it.
        with suppress(Exception), _raising_compile_errors():
            return bool((states(self.shared) - plain).norm() < _STATE_TOLERANCE * plain.norm())
        return False

    def _trial(self, samples: Sequence[Sample], temperature: float) -> tuple[bool, str]:
        fullest = _fullest_tree(samples, self.budget)
        plain = self._measure(self.plain, fullest, temperature)
        try:
            with _raising_compile_errors():
                shared = self._measure(self.shared, fullest, temperature)
        except Exception as error:
            return False, f"it failed ({type(error).__name__}: {first_line(error)})"
        gap = float((shared.gradient - plain.gradient).norm() / plain.gradient.norm())
        speed = plain.seconds / shared.seconds
        outcome = f"its gradient is {gap:.1%} from the plain one, at {speed:.2f} times the speed"
        return gap < GRADIENT_TOLERANCE and (speed > 1 or self._has_won_before), outcome

    def _measure(self, scorer: Scorer, samples: Sequence[Sample], temperature: float) -> _Result:
        self._gradient(scorer, samples, temperature)  # This untimed run compiles the kernels.
        began = self.clock()
        return _Result(self._gradient(scorer, samples, temperature), self.clock() - began)

    def _gradient(
        self, scorer: Scorer, samples: Sequence[Sample], temperature: float
    ) -> torch.Tensor:
        """Return the gradient of the answers' log-likelihood, as one vector.

        Advantages are left out, because they would cancel and leave mostly rounding error.
        """
        scale = _FP16_HEADROOM * sum(len(sample.answer) for sample in samples)
        # Earlier losses of this step may have accumulated gradients, which are put back below.
        trained = [
            (weight, weight.grad)
            for weight in self.trainer.model.parameters()
            if weight.requires_grad
        ]
        self.trainer.model.zero_grad()
        try:
            for scored in scorer.passes(samples, temperature):
                self.trainer.accelerator.backward(torch.cat(list(scored.values())).sum() / scale)
            gradient = torch.cat([weight.grad.flatten() for weight, _ in trained]).float()
            gradient[0].item()  # This waits for the GPU, so that the timing is complete.
            return gradient
        finally:
            for weight, earlier in trained:
                weight.grad = earlier
