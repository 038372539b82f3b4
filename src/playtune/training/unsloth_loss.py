"""Unsloth's losses on padded rows, in place of ours. Its GRPO loss is checked in every pass."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from playtune.config.settings import GRPO
from playtune.models.backends.base import BySample
from playtune.models.backends.padding import pad_left, pad_right, split_padded
from playtune.models.backends.upstream import require, require_parameters
from playtune.models.samples import Sample
from playtune.training.loss import Batch, policy_loss, weighted_advantages

_LOSS = "UnslothEfficientGRPO"
_LOSS_TOLERANCE = 0.02
IGNORED_LABEL = -100


class UnslothLoss:
    def __init__(self, trainer: Any, pad: int, budget: int) -> None:
        self._trainer, self._pad, self._budget = trainer, pad, budget

    def sft_losses(self, batch: Batch) -> Iterator[torch.Tensor]:
        for indices in split_padded(batch.samples, self._budget):
            chunk = [batch.samples[index] for index in indices]
            share = sum(len(sample.answer) for sample in chunk) / batch.tokens
            yield self._loss(sft_inputs(chunk, self._pad)) * share

    def policy_losses(
        self, batch: Batch, stage: GRPO, logprobs: BySample
    ) -> Iterator[torch.Tensor]:
        """Yield the GRPO loss of each pass, and add its log-probabilities to `logprobs`."""
        for indices in split_padded(batch.samples, self._budget):
            chunk = Batch([batch.samples[index] for index in indices], batch.tokens)
            # Unsloth fails if it has a KL weight but no reference log-probabilities.
            self._trainer.beta = stage.kl_weight if chunk.samples[0].reference_logprobs else 0.0
            loss, table = self._policy_loss(chunk, stage)
            logprobs |= _by_sample(indices, chunk.samples, table)
            yield loss

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperature: float) -> BySample:
        assert temperature == self._trainer.temperature
        logprobs: BySample = {}
        for indices in split_padded(samples, self._budget):
            chunk = [samples[index] for index in indices]
            with self._unused_pad(chunk) as pad:
                inputs = self._on_device(policy_inputs(chunk, pad))
                table, *_ = self._trainer._get_per_token_logps_and_entropies(
                    self._trainer.model,
                    torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
                    torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
                    inputs["completion_ids"].shape[1],
                )
            logprobs |= _by_sample(indices, chunk, table)
        return logprobs

    def _policy_loss(self, batch: Batch, stage: GRPO) -> tuple[torch.Tensor, torch.Tensor]:
        """Return Unsloth's loss, and the table of log-probabilities that it was computed from."""
        samples = batch.samples
        # The normaliser is passed in as sample weights, because Unsloth's backward pass can ignore
        # a scaling that is applied afterwards.
        weights = torch.tensor([sample.copies / batch.tokens for sample in samples])
        function = inspect.unwrap(self._trainer.compute_loss).__globals__.get(_LOSS)
        require(function, "unsloth", f"its GRPO trainer takes its loss with {_LOSS}")
        require_parameters(
            function.forward, "unsloth_zoo", _LOSS, "_new_logps", "_mask", "_advantages"
        )
        signature, apply, tables = inspect.signature(function.forward), function.apply, []

        # Unsloth does not return the table, and a second forward pass to get it would add a third
        # to the cost. So this wrapper captures it. The importance weights depend on the table, so
        # the wrapper also supplies the weighted advantages.
        def watched(*arguments: Any) -> Any:
            call = signature.bind(None, *arguments)
            tables.append(table := call.arguments["_new_logps"].detach())
            is_answer = _answer_mask(samples, table)
            require(
                call.arguments["_mask"].bool().equal(is_answer),
                "unsloth_zoo",
                "its loss moves padding to the right, and begins where the shortest prompt ends",
            )
            advantages = weighted_advantages(samples, table[is_answer].float(), stage)
            blank = torch.zeros_like(table, dtype=advantages.dtype)
            call.arguments["_advantages"] = blank.masked_scatter(is_answer, advantages)
            return apply(*call.args[1:])

        with patch.object(function, "apply", watched), self._unused_pad(samples) as pad:
            loss = self._loss(policy_inputs(samples, pad) | {"unsloth_sample_weight": weights})
        require(len(tables) == 1, "unsloth", f"its GRPO trainer calls {_LOSS} once for a batch")
        _require_our_loss(loss, batch, stage, tables[0])
        return loss, tables[0]

    @contextmanager
    def _unused_pad(self, samples: Sequence[Sample]) -> Iterator[int]:
        """Yield a pad token id that no sample contains, and make the tokenizer use it meanwhile.

        Unsloth drops every token that has the pad id, even one that the model sampled.
        """
        used = {token for sample in samples for token in sample.ids}
        if self._pad not in used:
            yield self._pad
            return
        tokenizer = self._trainer.processing_class
        tokenizer.pad_token_id = pad = next(
            token for token in itertools.count() if token not in used
        )
        try:
            yield pad
        finally:
            tokenizer.pad_token_id = self._pad

    def _loss(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        with self._trainer.compute_loss_context_manager():
            loss: torch.Tensor = self._trainer.compute_loss(
                self._trainer.model, self._on_device(inputs)
            )
        return loss

    def _on_device(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self._trainer.model.device) for name, tensor in inputs.items()}


def _answer_mask(samples: Sequence[Sample], table: torch.Tensor) -> torch.Tensor:
    mask = torch.zeros(table.shape, dtype=torch.bool)
    for line, span in zip(mask, answer_columns(samples), strict=True):
        line[span] = True
    return mask.to(table.device)


def _require_our_loss(loss: torch.Tensor, batch: Batch, stage: GRPO, table: torch.Tensor) -> None:
    samples = batch.samples
    ours = policy_loss(batch, _by_sample(range(len(samples)), samples, table.float()), stage)
    # Advantages cancel in the sum, so the tolerance is relative to the size of the terms.
    terms = sum(
        (1 + abs(sample.advantage)) * sample.copies * len(sample.answer) for sample in samples
    )
    scale = ours.abs() + terms / batch.tokens
    # A NaN passes this check, because the watchdog handles it.
    is_off = (loss.detach() - ours).abs() > _LOSS_TOLERANCE * scale
    require(not is_off, "unsloth_zoo", "its DAPO loss equals ours, given unsloth_sample_weight")


def _by_sample(indices: Sequence[int], samples: Sequence[Sample], table: torch.Tensor) -> BySample:
    lines = zip(indices, table, answer_columns(samples), strict=True)
    return {index: line[span] for index, line, span in lines}


def sft_inputs(samples: Sequence[Sample], pad: int) -> dict[str, torch.Tensor]:
    ids, mask = pad_right([sample.ids for sample in samples], pad)
    answers = [(IGNORED_LABEL,) * len(sample.prompt) + sample.answer for sample in samples]
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": pad_right(answers, IGNORED_LABEL)[0],
    }


def policy_inputs(samples: Sequence[Sample], pad: int) -> dict[str, torch.Tensor]:
    inputs = {"advantages": torch.tensor([sample.advantage for sample in samples])}
    inputs["prompt_ids"], inputs["prompt_mask"] = pad_left(
        [sample.prompt for sample in samples], pad
    )
    answers = [sample.answer for sample in samples]
    inputs["completion_ids"], inputs["completion_mask"] = pad_right(answers, pad)
    columns = answer_columns(samples)
    width = max(span.start for span in columns) + max(map(len, answers))
    for key, logprobs in (
        ("old_per_token_logps", [sample.old_logprobs for sample in samples]),
        ("ref_per_token_logps", [sample.reference_logprobs for sample in samples]),
    ):
        if logprobs[0]:
            inputs[key] = torch.zeros(len(samples), width)
            for target, span, values in zip(inputs[key], columns, logprobs, strict=True):
                target[span] = torch.tensor(values)
    return inputs


def answer_columns(samples: Sequence[Sample]) -> list[slice]:
    """Return the columns that each answer occupies in Unsloth's per-token tables.

    Unsloth moves all padding to the right, and then keeps the columns from the end of the shortest
    prompt on.
    """
    shortest = min(len(sample.prompt) for sample in samples)
    return [slice(len(sample.prompt) - shortest, len(sample.ids) - shortest) for sample in samples]
