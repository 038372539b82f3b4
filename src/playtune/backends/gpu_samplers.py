"""The two ways to sample on a GPU: Unsloth's colocated vLLM, or the model itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from playtune.backends.padding import pad_left
from playtune.model.chat import Chat
from playtune.model.rows import Ids, Request


class VllmSampler:
    """Owns the engine's sleep: it is awake only while sampling, and training has its memory."""

    name = "vLLM"

    def __init__(self, model: Any, chat: Chat, max_tokens: int, scratch: Path) -> None:
        self._model, self._chat, self._max_tokens = model, chat, max_tokens
        self._engine = model.vllm_engine
        self._adapter_folder = str(scratch / "live_adapter")
        self._has_standby = self._engine.llm_engine.vllm_config.model_config.enable_sleep_mode
        self._sleep()

    @contextmanager
    def awake(self) -> Iterator[None]:
        if self._has_standby:
            torch.cuda.empty_cache()  # the engine needs back what training has cached
            self._engine.wake_up()
        yield
        # Not after an error: sleeping a broken engine would raise again and hide the cause.
        self._sleep()

    def _sleep(self) -> None:
        if self._has_standby:
            self._engine.sleep(level=1)
        else:
            self._engine.reset_prefix_cache()  # it holds the work of weights that will change

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Ids]:
        from vllm import SamplingParams

        parameters = [
            SamplingParams(
                temperature=temperature,
                max_tokens=self._max_tokens,
                seed=request.seed,
                stop_token_ids=sorted(self._chat.stop_ids),
                detokenize=False,
            )
            for request in requests
        ]
        outputs = self._model.fast_generate(
            [{"prompt_token_ids": list(request.prompt)} for request in requests],
            sampling_params=parameters,
            # Without this, vLLM samples the base model and says nothing.
            lora_request=self._model.load_lora(self._adapter_folder, load_tensors=True),
            use_tqdm=False,
        )
        return [tuple(output.outputs[0].token_ids) for output in outputs]


class ModelSampler:
    name = "the model itself, which is much slower than vLLM"
    ROWS_AT_ONCE = 16

    def __init__(self, model: Any, chat: Chat, max_tokens: int) -> None:
        self._model, self._chat, self._max_tokens = model, chat, max_tokens

    @contextmanager
    def awake(self) -> Iterator[None]:
        yield

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Ids]:
        return [
            answer
            for first in range(0, len(requests), self.ROWS_AT_ONCE)
            for answer in self._generate(requests[first : first + self.ROWS_AT_ONCE], temperature)
        ]

    def _generate(self, requests: Sequence[Request], temperature: float) -> list[Ids]:
        pad = self._chat.tokenizer.pad_token_id
        prompts, mask = pad_left([request.prompt for request in requests], pad)
        # The model's own defaults (top-k, top-p, penalties) would sample another policy.
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        torch.manual_seed(requests[0].seed)
        output = self._model.generate(
            input_ids=prompts.to(self._model.device),
            attention_mask=mask.to(self._model.device),
            max_new_tokens=self._max_tokens,
            do_sample=bool(temperature),
            repetition_penalty=1.0,
            eos_token_id=sorted(self._chat.stop_ids),
            pad_token_id=pad,
            use_cache=True,
            **sampling,
        )
        return [self._up_to_stop(row) for row in output[:, prompts.shape[1] :].tolist()]

    def _up_to_stop(self, ids: list[int]) -> Ids:
        stops = (index for index, token in enumerate(ids) if token in self._chat.stop_ids)
        return tuple(ids[: next(stops, len(ids)) + 1])
