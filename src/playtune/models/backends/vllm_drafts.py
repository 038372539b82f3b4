"""Gives playtune's drafts to vLLM, whose rejection sampler keeps the distribution exact."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar
from unittest.mock import patch

from playtune.models.backends.base import Backend
from playtune.models.backends.upstream import internal
from playtune.models.drafts import LONGEST_CONTEXT, LONGEST_DRAFT

# A GPU's forward pass is limited by reading the weights until it has about this many tokens.
_PASS_COST = 128


class Proposer:
    """vLLM's `custom_class` proposer. The engine creates it, in playtune's own process."""

    backend: ClassVar[Backend | None] = None

    def __init__(self, vllm_config: Any) -> None:
        self._longest: int = vllm_config.model_config.max_model_len

    def load_model(self, _: Any) -> None:
        """vLLM's CPU runner calls this on every proposer. This one has no weights."""

    def propose(
        self, sampled: Sequence[Sequence[int]], lengths: Any, tokens: Any, **_: Any
    ) -> list[list[int]]:
        """Return a draft for each request, given the tokens that the latest step `sampled`.

        A request that is still reading its prompt has sampled nothing, and gets no draft.
        """
        drafts: list[list[int]] = [[] for _ in sampled]
        if not (backend := self.backend) or not backend.drafter.answers:
            return drafts
        running = [row for row, ids in enumerate(sampled) if ids]
        for row in running:
            length = int(lengths[row])
            latest = tokens[row, max(length - LONGEST_CONTEXT, 0) : length].tolist()
            draft = backend.drafter.draft(latest, len(running), _PASS_COST)
            drafts[row] += draft[: max(self._longest - length - 1, 0)]
        accepted = sum(len(sampled[row]) - 1 for row in running)
        backend.decoded.update(drafted_tokens=sum(map(len, drafts)), accepted_tokens=accepted)
        return drafts


def starting_with_drafts() -> AbstractContextManager[Any]:
    """Return a context in which Unsloth starts vLLM with `Proposer`.

    Unsloth passes a speculative configuration to vLLM only for its own suffix decoding.
    """
    internal("unsloth_zoo.vllm_utils:_vllm_suffix_decoding_config")
    config = {
        "method": "custom_class",
        "model": f"{__name__}.Proposer",
        "num_speculative_tokens": LONGEST_DRAFT,
    }
    return patch("unsloth_zoo.vllm_utils._vllm_suffix_decoding_config", return_value=config)
