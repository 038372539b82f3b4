"""The two ways to sample on a GPU: Unsloth's colocated vLLM, or the model itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from playtune.models.backends.padding import pad_left
from playtune.models.backends.upstream import internal, require
from playtune.models.chat import Chat
from playtune.models.prefix_tree.projections import lora_layers, lora_parts
from playtune.models.samples import Completion, Request
from playtune.utils.errors import ConfigError

_ROWS = 512  # of a weight give its columns' sizes
_TYPICAL_WEIGHT = 0.02
_NEARLY_WHOLE = 1.01  # a gain that is not worth applying


class FoldingGains:
    """Keeps a young adapter in the weights that vLLM samples from.

    Unsloth folds the adapter into the 16-bit weights, and a change under half their spacing rounds
    to nothing. vLLM's own LoRA is no cure: it adds to 16-bit outputs, and loses as much. So the
    adapter is scaled up until what survives the rounding is, on average, the true change. Each
    input column has a gain of its own: those with small weights lose the least and matter the most.
    """

    @torch.no_grad()
    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers, weights = layers, [layer.base_layer.weight for layer in layers]
        self._sizes = [_column_sizes(each[:: max(len(each) // _ROWS, 1)]) for each in weights]
        self._kept, self._gains = (e.to(weights[0].device) for e in _simulate(weights[0].dtype))

    @contextmanager
    def applied(self) -> Iterator[None]:
        originals = [(down := lora_parts(layer)[0], down.data) for layer in self._layers]
        try:
            for layer, sizes, (down, data) in zip(
                self._layers, self._sizes, originals, strict=True
            ):
                down.data = data * self._gains_of(layer, sizes)
            yield
        finally:
            for down, data in originals:
                down.data = data

    @torch.no_grad()
    def _gains_of(self, layer: Any, sizes: torch.Tensor) -> torch.Tensor:
        down, up, scale = lora_parts(layer)
        # The root mean square of each column of the change, without the change itself.
        changes = scale * ((up.T @ up @ down * down).sum(dim=0).clamp(min=0) / len(up)).sqrt()
        return self._gains[torch.bucketize(changes / sizes, self._kept[:-1])]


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
    ) -> list[Completion]:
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


def _vllm_answer(output: Any) -> Completion:
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return Completion(
        tuple(output.token_ids), tuple(known[token].logprob for token, known in pairs)
    )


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

    def _up_to_stop(self, ids: list[int], logprobs: list[float]) -> Completion:
        stops = (index for index, token in enumerate(ids) if token in self._chat.stop_ids)
        length = next(stops, len(ids) - 1) + 1
        return Completion(tuple(ids[:length]), tuple(logprobs[:length]))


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


def _column_sizes(weight: torch.Tensor) -> torch.Tensor:
    return weight.float().abs().median(dim=0).values


def _simulate(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """For normal weights and changes: sizes of change that survive, and the gain behind each.

    A size is a share of the median weight.
    """
    generator = torch.Generator().manual_seed(0)
    weights, directions = torch.randn(2, 2**16, generator=generator, device="cpu")
    weights = (_TYPICAL_WEIGHT * weights).to(dtype).float()
    median, made = (
        _column_sizes(weights),
        torch.finfo(dtype).eps * 2 ** (torch.arange(-96, 49) / 16),
    )
    changes = ((weights + share * median * directions).to(dtype) - weights for share in made)
    kept = torch.stack([each @ directions for each in changes]) / (directions @ directions) / median
    return kept, torch.where(made / kept < _NEARLY_WHOLE, 1, made / kept)
