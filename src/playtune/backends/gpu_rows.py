"""The plain way to score on a GPU: padded rows through the losses of Unsloth's trainers."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from playtune.backends.padding import answer_columns, policy_inputs, sft_inputs, split_padded
from playtune.backends.scorer import ByRow, Part, Scorer
from playtune.backends.upstream import require, require_parameters
from playtune.config.settings import SFT
from playtune.model.rows import Row
from playtune.training.loss import Objective

_LOSS = "UnslothEfficientGRPO"
_LOSS_TOLERANCE = 0.02


class UnslothRowScorer(Scorer):
    def __init__(self, trainer: Any, pad: int, budget: int) -> None:
        self._trainer, self._pad, self._budget = trainer, pad, budget

    def parts(self, objective: Objective, rows: Sequence[Row]) -> Iterator[Part]:
        for indices in split_padded(rows, self._budget):
            own = [rows[index] for index in indices]
            if isinstance(objective.stage, SFT):
                share = sum(len(row.answer) for row in own) / objective.step_tokens
                yield Part(self._loss(sft_inputs(own, self._pad)) * share, {})
            else:
                # Unsloth fails on a KL weight without a reference.
                self._trainer.beta = objective.stage.kl_weight if own[0].reference_logprobs else 0.0
                loss, table = self._policy_loss(objective, own)
                yield Part(loss, _by_row(indices, own, table))

    @torch.no_grad()
    def logprobs(self, objective: Objective, rows: Sequence[Row]) -> ByRow:
        found: ByRow = {}
        for indices in split_padded(rows, self._budget):
            own = [rows[index] for index in indices]
            with self._unused_pad(own) as pad:
                inputs = self._on_device(policy_inputs(own, pad))
                table, *_ = self._trainer._get_per_token_logps_and_entropies(
                    self._trainer.model,
                    torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
                    torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
                    inputs["completion_ids"].shape[1],
                )
            found |= _by_row(indices, own, table)
        return found

    def _policy_loss(
        self, objective: Objective, rows: list[Row]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and the table of log-probabilities that it was taken from."""
        # The normaliser goes inside: Unsloth's backward pass can ignore a later scaling.
        weights = torch.tensor([row.copies / objective.step_tokens for row in rows])
        function = inspect.unwrap(self._trainer.compute_loss).__globals__.get(_LOSS)
        require(function, "unsloth", f"its GRPO trainer takes its loss with {_LOSS}")
        require_parameters(
            function.forward, "unsloth_zoo", _LOSS, "_new_logps", "_mask", "_advantages"
        )
        signature, apply, tables = inspect.signature(function.forward), function.apply, []

        # Unsloth does not return the table, and a second forward pass for it would cost a third.
        # The importance weights come from it too, so the advantages are put in here.
        def watched(*arguments: Any) -> Any:
            call = signature.bind(None, *arguments)
            tables.append(table := call.arguments["_new_logps"].detach())
            is_answer = _answer_mask(rows, table)
            require(
                call.arguments["_mask"].bool().equal(is_answer),
                "unsloth_zoo",
                "its loss moves padding to the right, and begins where the shortest prompt ends",
            )
            advantages = objective.advantages(rows, table[is_answer].float())
            blank = torch.zeros_like(table, dtype=advantages.dtype)
            call.arguments["_advantages"] = blank.masked_scatter(is_answer, advantages)
            return apply(*call.args[1:])

        with patch.object(function, "apply", watched), self._unused_pad(rows) as pad:
            loss = self._loss(policy_inputs(rows, pad) | {"unsloth_sample_weight": weights})
        require(len(tables) == 1, "unsloth", f"its GRPO trainer calls {_LOSS} once for a batch")
        _require_our_loss(loss, objective, rows, tables[0])
        return loss, tables[0]

    @contextmanager
    def _unused_pad(self, rows: Sequence[Row]) -> Iterator[int]:
        """Unsloth drops every token with the pad's id, even one that the model has sampled."""
        used = {token for row in rows for token in row.ids}
        if self._pad not in used:
            yield self._pad
            return
        tokenizer = self._trainer.processing_class
        tokenizer.pad_token_id = pad = next(each for each in itertools.count() if each not in used)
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


def _answer_mask(rows: Sequence[Row], table: torch.Tensor) -> torch.Tensor:
    mask = torch.zeros(table.shape, dtype=torch.bool)
    for line, span in zip(mask, answer_columns(rows), strict=True):
        line[span] = True
    return mask.to(table.device)


def _require_our_loss(
    loss: torch.Tensor, objective: Objective, rows: Sequence[Row], table: torch.Tensor
) -> None:
    ours = objective.loss(rows, [table[_answer_mask(rows, table)].float()])
    # Advantages cancel, so the scale is that of the terms and not of their sum.
    terms = sum((1 + abs(row.advantage)) * row.copies * len(row.answer) for row in rows)
    scale = ours.abs() + terms / objective.step_tokens
    is_off = (loss.detach() - ours).abs() > _LOSS_TOLERANCE * scale  # NaN is the watchdog's affair
    require(not is_off, "unsloth_zoo", "its DAPO loss equals ours, given unsloth_sample_weight")


def _by_row(indices: Sequence[int], rows: Sequence[Row], table: torch.Tensor) -> ByRow:
    lines = zip(indices, table, answer_columns(rows), strict=True)
    return {index: line[span] for index, line, span in lines}
