"""Rows as the padded tensors that Unsloth's losses take."""

from collections.abc import Sequence

import torch

from playtune.model.rows import Ids, Row

IGNORED_LABEL = -100


def pad_right(sequences: Sequence[Ids], pad: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and their mask."""
    width = max(map(len, sequences))
    ids = torch.tensor([[*each, *[pad] * (width - len(each))] for each in sequences])
    lengths = torch.tensor([len(each) for each in sequences])
    return ids, (torch.arange(width) < lengths[:, None]).long()


def pad_left(sequences: Sequence[Ids], pad: int) -> tuple[torch.Tensor, torch.Tensor]:
    ids, mask = pad_right([each[::-1] for each in sequences], pad)
    return ids.flip(1), mask.flip(1)


def sft_inputs(rows: Sequence[Row], pad: int) -> dict[str, torch.Tensor]:
    ids, mask = pad_right([row.ids for row in rows], pad)
    answers = [(IGNORED_LABEL,) * len(row.prompt) + row.answer for row in rows]
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": pad_right(answers, IGNORED_LABEL)[0],
    }


def policy_inputs(rows: Sequence[Row], pad: int) -> dict[str, torch.Tensor]:
    inputs = {"advantages": torch.tensor([row.advantage for row in rows])}
    inputs["prompt_ids"], inputs["prompt_mask"] = pad_left([row.prompt for row in rows], pad)
    answers = [row.answer for row in rows]
    inputs["completion_ids"], inputs["completion_mask"] = pad_right(answers, pad)
    columns = answer_columns(rows)
    width = max(span.start for span in columns) + max(map(len, answers))
    for key, logprobs in (
        ("old_per_token_logps", [row.old_logprobs for row in rows]),
        ("ref_per_token_logps", [row.reference_logprobs for row in rows]),
    ):
        if logprobs[0]:
            inputs[key] = torch.zeros(len(rows), width)
            for target, span, values in zip(inputs[key], columns, logprobs, strict=True):
                target[span] = torch.tensor(values)
    return inputs


def answer_columns(rows: Sequence[Row]) -> list[slice]:
    """Where each answer lies in Unsloth's per-token tables.

    It moves all padding to the right, then keeps the columns from the end of the shortest prompt.
    """
    shortest = min(len(row.prompt) for row in rows)
    return [slice(len(row.prompt) - shortest, len(row.ids) - shortest) for row in rows]


def split_padded(rows: Sequence[Row], budget: int) -> list[list[int]]:
    """Indices of rows of similar length, within `budget` tokens once padded, or of a single row."""
    chunks: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index].ids)):
        if chunks and _padded_tokens([rows[each] for each in (*chunks[-1], index)]) <= budget:
            chunks[-1].append(index)
        else:
            chunks.append([index])
    return chunks


def _padded_tokens(rows: Sequence[Row]) -> int:
    return len(rows) * (max(len(row.prompt) for row in rows) + max(len(row.answer) for row in rows))
