"""Samples as padded tensors."""

from collections.abc import Sequence

import torch

from playtune.models.samples import Ids, Sample


def pad_right(sequences: Sequence[Ids], pad: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and their mask."""
    width = max(map(len, sequences))
    ids = torch.tensor([[*each, *[pad] * (width - len(each))] for each in sequences])
    lengths = torch.tensor([len(each) for each in sequences])
    return ids, (torch.arange(width) < lengths[:, None]).long()


def pad_left(sequences: Sequence[Ids], pad: int) -> tuple[torch.Tensor, torch.Tensor]:
    ids, mask = pad_right([each[::-1] for each in sequences], pad)
    return ids.flip(1), mask.flip(1)


def split_padded(samples: Sequence[Sample], budget: int) -> list[list[int]]:
    """Indices of samples of similar length: as many as fit `budget` once padded, or one."""
    chunks: list[list[int]] = []
    for index in sorted(range(len(samples)), key=lambda index: len(samples[index].ids)):
        if chunks and _padded_tokens([samples[each] for each in (*chunks[-1], index)]) <= budget:
            chunks[-1].append(index)
        else:
            chunks.append([index])
    return chunks


def _padded_tokens(samples: Sequence[Sample]) -> int:
    return len(samples) * (
        max(len(sample.prompt) for sample in samples)
        + max(len(sample.answer) for sample in samples)
    )
