"""Samples with Unsloth's colocated vLLM, and manages its sleep, adapter and prefix cache.

Unsloth's `fast_generate` merges ("folds") the adapter into the weights and empties the cache at
every call. It also returns only when all answers are done. So this module steps the engine itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from playtune.models.backends.base import Backend
from playtune.models.backends.folding import FoldingGains
from playtune.models.backends.upstream import internal, require
from playtune.models.backends.vllm_drafts import Proposer
from playtune.models.prefix_tree.projections import lora_layers
from playtune.models.samples import Completion, Request
from playtune.utils.errors import ConfigError

_UNSLOTH = "unsloth_zoo.vllm_utils"


class VllmSampler:
    """Keeps the engine awake only while sampling, so that training can use its memory otherwise.

    No weights are trained while the engine is awake, so its prefix cache is valid until it sleeps.
    """

    def __init__(self, backend: Backend, scratch: Path) -> None:
        self._backend, self._engine = backend, backend.model.vllm_engine
        self._timed = backend.stopwatch.part
        self._adapter_folder = str(scratch / "live_adapter")
        self._folded = internal(f"{_UNSLOTH}:_MergedLoRARequest")
        self._fold = internal(f"{_UNSLOTH}:merged_rollout", "state")
        self._unfolded_request = internal(f"{_UNSLOTH}:_merged_rollout_rest_request", "request")
        config, context = self._engine.llm_engine.vllm_config, backend.spec.context
        self.name = f"vLLM, {config.scheduler_config.max_num_seqs} answers at once"
        if (longest := config.model_config.max_model_len) < context:
            raise ConfigError(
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
        self._wake_count = self._slot = 0
        self._loras: dict[int, Any] = {}
        """Each slot's LoRA request, or None if the slot's adapter is fully merged."""
        self._folding = ExitStack()
        self._is_handed_over = False
        self._pending: set[str] = set()
        self._sleep()

    @cached_property
    def _gains(self) -> FoldingGains:
        return FoldingGains(lora_layers(self._backend.model))

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._wake_count, self._loras = self._wake_count + 1, {}
        if self._has_standby:
            with self._timed("wake"):
                # The engine needs the memory that torch cached for training.
                torch.cuda.empty_cache()
                self._engine.wake_up()
        Proposer.backend = self._backend
        try:
            yield
        finally:
            Proposer.backend = None
            self.leave_for(0)
        # This is skipped after an error, because putting a broken engine to sleep would raise again
        # and hide the cause.
        with self._timed("sleep"):
            self._sleep()

    def _sleep(self) -> None:
        if self._has_standby:
            self._engine.sleep(level=1)
        else:
            self._engine.reset_prefix_cache()

    def leave_for(self, slot: int) -> None:
        """Unmerge the current adapter, and make `slot` the next to sample.

        Call this before the live adapter changes, because unmerging needs the weights that were
        merged.
        """
        with self._timed("handover"), self._folding:
            self._slot, self._is_handed_over = slot, False
            if self._pending:  # A game has failed, or the run was interrupted.
                dropped, self._pending = list(self._pending), set()
                self._engine.llm_engine.abort_request(dropped)

    def _hand_over(self) -> None:
        """Give vLLM the live adapter. Without this, vLLM would silently sample the base model."""
        adapter = self._backend.model.load_lora(self._adapter_folder, load_tensors=True)
        if isinstance(adapter, self._folded):
            self._folding.enter_context(self._gains.applied())
            with redirect_stdout(None):  # Unsloth prints a line of statistics at every merge.
                self._folding.enter_context(self._fold(adapter.state))
            adapter = self._unfolded_request(adapter)
        # Keep the slot's first request, since a request with a new name would miss the cache.
        self._loras.setdefault(self._slot, adapter)
        self._is_handed_over = True

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Completion]:
        answers = self.exchange(dict(enumerate(requests)), temperature, max_tokens)
        while self._pending:
            answers |= self.exchange({}, temperature, max_tokens)
        return [answers[index] for index in range(len(requests))]

    def exchange(
        self, requests: Mapping[int, Request], temperature: float, max_tokens: int
    ) -> dict[int, Completion]:
        if not self._is_handed_over:
            with self._timed("handover"):
                self._hand_over()
        for key, request in requests.items():
            self._add(str(key), request, temperature, max_tokens)
        answers: dict[int, Completion] = {}
        while self._pending and not answers:
            self._backend.decoded.update(decode_steps=1)
            for output in self._engine.llm_engine.step():
                self._pending.remove(output.request_id)
                answers[int(output.request_id)] = _answer(output.outputs[0])
                cached, whole = output.num_cached_tokens or 0, len(output.prompt_token_ids)
                self._backend.prompt_tokens.update(cached=cached, computed=whole - cached)
        return answers

    def _add(self, name: str, request: Request, temperature: float, max_tokens: int) -> None:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        parameters = SamplingParams(
            temperature=temperature,
            max_tokens=max_tokens,
            seed=request.seed,
            stop_token_ids=sorted(self._backend.chat.stop_ids),
            ignore_eos=not self._backend.chat.stop_ids,
            logprobs=0,  # This asks for the log-probability of only the sampled token.
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        # vLLM sees every merged adapter as the base model. The salt keeps their caches apart.
        prompt = tokens_input(list(request.prompt), cache_salt=f"{self._wake_count}-{self._slot}")
        adapter = self._loras[self._slot]
        self._engine.llm_engine.add_request(name, prompt, parameters, lora_request=adapter)
        self._pending.add(name)


def _answer(output: Any) -> Completion:
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return Completion(
        tuple(output.token_ids), tuple(logprobs[token].logprob for token, logprobs in pairs)
    )
