"""The DAPO loss in plain torch. On a GPU, Unsloth computes the same thing."""

from collections.abc import Sequence

import torch

from playtune.config.settings import GRPO
from playtune.model.rows import Row


def dapo_loss(stage: GRPO, rows: Sequence[Row], logprobs: Sequence[torch.Tensor]) -> torch.Tensor:
    """The sum over all answer tokens; the caller divides by the step's token count."""
    terms = []
    for row, new in zip(rows, logprobs, strict=True):
        old = new.detach() if row.old_logprobs is None else new.new_tensor(row.old_logprobs)
        ratio = (new - old).exp()
        clipped = ratio.clamp(1 - stage.clip_low, 1 + stage.clip_high)
        terms.append(-torch.minimum(ratio * row.advantage, clipped * row.advantage))
        if row.reference_logprobs is not None:
            # The k3 estimator, with the bounds that Unsloth uses.
            gap = (new.new_tensor(row.reference_logprobs) - new).clamp(-20, 20)
            terms.append(stage.kl_weight * (gap.exp() - gap - 1).clamp(max=10))
    return torch.cat(terms).sum()
