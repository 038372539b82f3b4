"""The terms of the distillation loss, token by token. Arguments are log-probabilities."""

from typing import NamedTuple

import torch

_NOTHING = -1e4  # a log-probability; minus infinity would make 0 * log 0 a NaN


class TopK(NamedTuple):
    """A teacher's likeliest tokens at each position, and the mass of all the others."""

    ids: torch.Tensor
    logprobs: torch.Tensor
    tail: torch.Tensor


def kl(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first.exp() * (first - second)).sum(dim=-1)


def sampled_kl(student: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """From the sampled token's alone. Value and gradient are those of `kl` on average."""
    return (student - other).detach() * (student - student.detach()).exp()


def top_k(logprobs: torch.Tensor, k: int) -> TopK:
    values, ids = logprobs.topk(min(k, logprobs.shape[-1]))
    return TopK(ids, values, _tail(logprobs, ids))


def gold_kl(teacher: TopK, student: torch.Tensor) -> torch.Tensor:
    """The forward KL, with all tokens outside the top taken as one. It bounds the full one."""
    ours = student.gather(-1, teacher.ids), _tail(student, teacher.ids)[..., None]
    theirs = teacher.logprobs, teacher.tail[..., None]
    return kl(torch.cat(theirs, dim=-1), torch.cat(ours, dim=-1))


def _tail(logprobs: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Summed, since one less the top would be mere rounding where a token is nearly sure."""
    return logprobs.scatter(-1, ids, _NOTHING).logsumexp(dim=-1)
