"""Chooses between fp32 and bf16 on a CPU, by timing a matrix product in each."""

import timeit
from functools import cache
from typing import TypeVar

from playtune.config.settings import ModelSpec
from playtune.utils.served import is_served

_WORTHWHILE_GAIN = 1.3
Spec = TypeVar("Spec", bound=ModelSpec)


def with_precision(spec: Spec) -> Spec:
    """Return the settings with a measured precision in place of `auto`."""
    if spec.cpu_precision != "auto":
        return spec
    allows_bf16 = spec.backend == "cpu" and not spec.full_training and not is_served(spec.model)
    precision = "bf16" if allows_bf16 and bf16_gain() > _WORTHWHILE_GAIN else "fp32"
    return spec.model_copy(update={"cpu_precision": precision})


@cache
def bf16_gain() -> float:
    """Return how many times faster a layer's matrix product is in bf16 than in fp32.

    The result is below 1 on a processor that only emulates bf16.
    """
    import torch

    from playtune.models.prefix_tree.projections import has_fast_products, product

    def seconds(dtype: torch.dtype) -> float:
        rows, weight = (torch.ones(count, 576, dtype=dtype) for count in (256, 3072))
        return min(timeit.repeat(lambda: product(rows, weight), number=1, repeat=20))

    if not has_fast_products(torch.empty(0, dtype=torch.bfloat16)):
        return 0.0
    return seconds(torch.float32) / seconds(torch.bfloat16)
