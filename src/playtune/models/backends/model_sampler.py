"""Sampling on a GPU with the model itself, where vLLM is not used."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from playtune.models.backends.padding import pad_left
from playtune.models.backends.upstream import internal
from playtune.models.chat import Chat
from playtune.models.samples import Completion, Request


class ModelSampler:
    name = "the model itself, which is much slower than vLLM"
    BUDGETS_AT_ONCE = 4  # A token in the KV cache takes far less memory than one in training.

    def __init__(self, model: Any, chat: Chat, token_budget: int, counts: Counter[str]) -> None:
        self._model, self._chat, self._counts = model, chat, counts
        self._tokens_at_once = self.BUDGETS_AT_ONCE * token_budget

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Set Unsloth up as its own trainer does for rollouts, which decode with CUDA graphs."""
        with internal("unsloth.models._decode_graphs:rl_generation")():
            yield
        internal("unsloth.models._decode_graphs:release_for_training", "model")(self._model)

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Completion]:
        longest = max(len(request.prompt) for request in requests) + max_tokens
        rows = max(self._tokens_at_once // longest, 1)
        return [
            answer
            for first in range(0, len(requests), rows)
            for answer in self._generate(requests[first : first + rows], temperature, max_tokens)
        ]

    def _generate(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Completion]:
        pad = self._chat.tokenizer.pad_token_id
        prompts, mask = pad_left([request.prompt for request in requests], pad)
        # The model's own defaults (top-k, top-p, penalties) would sample from a different policy.
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        recorder = _Recorder(temperature or 1.0)
        torch.manual_seed(requests[0].seed)
        output = self._model.generate(
            input_ids=prompts.to(self._model.device),
            attention_mask=mask.to(self._model.device),
            max_new_tokens=max_tokens,
            do_sample=bool(temperature),
            repetition_penalty=1.0,
            eos_token_id=sorted(self._chat.stop_ids) or None,
            pad_token_id=pad,
            use_cache=True,
            logits_processor=[recorder],
            **sampling,
        )
        self._counts.update(decode_steps=output.shape[1] - prompts.shape[1])
        answers = zip(output[:, prompts.shape[1] :].tolist(), recorder.finish(output), strict=True)
        return [self._up_to_stop(ids, logprobs) for ids, logprobs in answers]

    def _up_to_stop(self, ids: list[int], logprobs: list[float]) -> Completion:
        answer = self._chat.up_to_stop(ids)
        return Completion(answer, tuple(logprobs[: len(answer)]))


class _Recorder:
    """Records each sampled token's log-probability.

    Asking `generate` for them would keep the full logits of every step in memory.
    """

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._columns: list[torch.Tensor] = []
        self._pending: tuple[int, torch.Tensor] | None = None

    def __call__(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        self._record(ids)
        self._pending = ids.shape[1], (logits.float() / self._temperature).log_softmax(dim=-1)
        return logits

    def finish(self, ids: torch.Tensor) -> list[list[float]]:
        self._record(ids)
        return torch.cat(self._columns, dim=1).tolist()

    def _record(self, ids: torch.Tensor) -> None:
        if self._pending and self._pending[0] < ids.shape[1]:
            position, table = self._pending
            self._columns.append(table.gather(1, ids[:, position, None]))
