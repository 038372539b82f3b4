"""Turns samples into padded tensors, and splits them into batches that fit a token budget."""

from collections.abc import Sequence

import torch

from playtune.models.samples import Ids, Sample


def pad_right(sequences: Sequence[Ids], pad: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sequences padded on the right, and their attention mask."""
    width = max(map(len, sequences))
    ids = torch.tensor([[*sequence, *[pad] * (width - len(sequence))] for sequence in sequences])
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return ids, (torch.arange(width) < lengths[:, None]).long()


def pad_left(sequences: Sequence[Ids], pad: int) -> tuple[torch.Tensor, torch.Tensor]:
    ids, mask = pad_right([sequence[::-1] for sequence in sequences], pad)
    return ids.flip(1), mask.flip(1)


def split_padded(samples: Sequence[Sample], budget: int) -> list[list[int]]:
    """Split samples into batches of similar length, and return each batch's indices.

    A batch fits `budget` tokens once it is padded, unless it holds a single sample.
    """
    chunks: list[list[int]] = []
    for index in sorted(range(len(samples)), key=lambda index: len(samples[index].ids)):
        if (
            chunks
            and _padded_tokens([samples[member] for member in (*chunks[-1], index)]) <= budget
        ):
            chunks[-1].append(index)
        else:
            chunks.append([index])
    return chunks


def _padded_tokens(samples: Sequence[Sample]) -> int:
    return len(samples) * (
        max(len(sample.prompt) for sample in samples)
        + max(len(sample.answer) for sample in samples)
    )
