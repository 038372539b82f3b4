"""The two ways to sample on a GPU: Unsloth's colocated vLLM, or the model itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from playtune.backends.gpu_folding import FoldingGains
from playtune.backends.padding import pad_left
from playtune.backends.upstream import internal, require
from playtune.errors import BadInput
from playtune.model.chat import Chat
from playtune.model.rows import Answer, Request
from playtune.sharing.projections import lora_layers


class VllmSampler:
    """Owns the engine's sleep: it is awake only while sampling, and training has its memory."""

    def __init__(self, model: Any, chat: Chat, scratch: Path, context: int) -> None:
        self._model, self._chat = model, chat
        self._engine = model.vllm_engine
        self._adapter_folder = str(scratch / "live_adapter")
        self._folded = internal("unsloth_zoo.vllm_utils:_MergedLoRARequest")
        config = self._engine.llm_engine.vllm_config
        self.name = f"vLLM, {config.scheduler_config.max_num_seqs} answers at once"
        if (longest := config.model_config.max_model_len) < context:
            raise BadInput(
                f"vLLM has room for {longest} tokens, and context is {context}, so it would cut "
                f"answers short. Free the GPU, or pass --set context={longest}, "
                "--set load_in_4bit=true or --set sampler=model."
            )
        require(
            config.model_config.logprobs_mode == "processed_logprobs",
            "unsloth_zoo",
            "vLLM is set to report log-probabilities at the sampling temperature",
        )
        self._has_standby = config.model_config.enable_sleep_mode
        self._sleep()

    @cached_property
    def _gains(self) -> FoldingGains:
        return FoldingGains(lora_layers(self._model))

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

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Answer]:
        from vllm import SamplingParams

        parameters = [
            SamplingParams(
                temperature=temperature,
                max_tokens=max_tokens,
                seed=request.seed,
                stop_token_ids=sorted(self._chat.stop_ids),
                ignore_eos=not self._chat.stop_ids,
                logprobs=0,  # the sampled token's alone
                detokenize=False,
            )
            for request in requests
        ]
        # Without it, vLLM samples the base model and says nothing.
        adapter = self._model.load_lora(self._adapter_folder, load_tensors=True)
        with self._gains.applied() if isinstance(adapter, self._folded) else nullcontext():
            outputs = self._model.fast_generate(
                [{"prompt_token_ids": list(request.prompt)} for request in requests],
                sampling_params=parameters,
                lora_request=adapter,
                use_tqdm=False,
            )
        return [_vllm_answer(output.outputs[0]) for output in outputs]


def _vllm_answer(output: Any) -> Answer:
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return Answer(tuple(output.token_ids), tuple(known[token].logprob for token, known in pairs))


class ModelSampler:
    name = "the model itself, which is much slower than vLLM"
    BUDGETS_AT_ONCE = 4  # a token in the cache takes far less memory than one in training

    def __init__(self, model: Any, chat: Chat, token_budget: int) -> None:
        self._model, self._chat = model, chat
        self._tokens_at_once = self.BUDGETS_AT_ONCE * token_budget

    @contextmanager
    def awake(self) -> Iterator[None]:
        """As around the rollouts of Unsloth's own trainer, which decode with CUDA graphs."""
        with internal("unsloth.models._decode_graphs:rl_generation")():
            yield
        internal("unsloth.models._decode_graphs:release_for_training", "model")(self._model)

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Answer]:
        longest = max(len(request.prompt) for request in requests) + max_tokens
        rows = max(self._tokens_at_once // longest, 1)
        return [
            answer
            for first in range(0, len(requests), rows)
            for answer in self._generate(requests[first : first + rows], temperature, max_tokens)
        ]

    def _generate(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Answer]:
        pad = self._chat.tokenizer.pad_token_id
        prompts, mask = pad_left([request.prompt for request in requests], pad)
        # The model's own defaults (top-k, top-p, penalties) would sample another policy.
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
        answers = zip(output[:, prompts.shape[1] :].tolist(), recorder.finish(output), strict=True)
        return [self._up_to_stop(ids, logprobs) for ids, logprobs in answers]

    def _up_to_stop(self, ids: list[int], logprobs: list[float]) -> Answer:
        stops = (index for index, token in enumerate(ids) if token in self._chat.stop_ids)
        length = next(stops, len(ids) - 1) + 1
        return Answer(tuple(ids[:length]), tuple(logprobs[:length]))


class _Recorder:
    """Notes each sampled token's log-probability. `generate` would keep every step's logits."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._columns: list[torch.Tensor] = []
        self._pending: tuple[int, torch.Tensor] | None = None

    def __call__(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        self._note(ids)
        self._pending = ids.shape[1], (logits.float() / self._temperature).log_softmax(dim=-1)
        return logits

    def finish(self, ids: torch.Tensor) -> list[list[float]]:
        self._note(ids)
        return torch.cat(self._columns, dim=1).tolist()

    def _note(self, ids: torch.Tensor) -> None:
        if self._pending and self._pending[0] < ids.shape[1]:
            position, table = self._pending
            self._columns.append(table.gather(1, ids[:, position, None]))
