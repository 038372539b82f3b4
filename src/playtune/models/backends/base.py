"""The interface that stages need from a backend, and the adapter handling of both backends."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from playtune.config.settings import ModelSpec
from playtune.games.types import Turn
from playtune.models.adapters import read_adapter
from playtune.models.chat import Chat
from playtune.models.drafts import Drafter
from playtune.models.player import ModelPlayer
from playtune.models.prefix_tree.head import Pass
from playtune.models.samples import Completion, Request, Sample
from playtune.models.serving import write_template
from playtune.models.weights import LiveWeights, Weights, lora_weights
from playtune.utils.stopwatch import Stopwatch
from playtune.utils.terminal import show

BySample = dict[int, torch.Tensor]
"""The log-probabilities of answers, by the index of their sample."""


class Scorer(ABC):
    """Scores given answers, one forward pass at a time. A scorer is independent of any loss.

    Backpropagate through each pass before asking for the next, so that only one pass is in memory.
    """

    head: torch.Tensor

    @abstractmethod
    def run(self, samples: Sequence[Sample]) -> Iterator[Pass]: ...

    def passes(self, samples: Sequence[Sample], temperature: float) -> Iterator[BySample]:
        return (forward.logprobs(self.head, samples, temperature) for forward in self.run(samples))

    def answer_states(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Yield each pass's sample indices, and the state that predicts each answer token."""
        return ((indices, states[positions]) for indices, states, positions in self.run(samples))

    @torch.no_grad()
    def states_by_sample(self, samples: Sequence[Sample]) -> dict[int, torch.Tensor]:
        states: dict[int, torch.Tensor] = {}
        for indices, joined in self.answer_states(samples):
            lengths = [len(samples[index].answer) for index in indices]
            states |= zip(indices, joined.split(lengths), strict=True)
        return states

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperature: float) -> BySample:
        """Return the log-probabilities of the answers' tokens, without a gradient."""
        passes = self.passes(samples, temperature)
        return {index: values for scored in passes for index, values in scored.items()}

    def state_dict(self) -> bool | None:
        """Return whether the scorer chose prefix trees, or None if it has made no choice."""
        return None

    def load_state_dict(self, passed: bool | None) -> None:  # noqa: B027
        """Restore the choice that `state_dict` returned, when a stage resumes."""


class Backend(LiveWeights, ABC):
    """One model with one LoRA adapter, loaded once for all stages.

    In full training, the model's own weights take the place of the adapter. A teacher may have no
    trainable weights at all.
    """

    reads_while_sampling = False
    """Whether `read` may be called inside `sampling`, where it shares the prompt cache."""

    def __init__(self, spec: ModelSpec, model: Any, chat: Chat) -> None:
        self.spec, self.model, self.chat = spec, model, chat
        self.stopwatch = Stopwatch()
        self.prompt_tokens: Counter[str] = Counter()
        """The numbers of prompt tokens that the sampler has `computed` and has found `cached`."""
        self.decoded: Counter[str] = Counter()
        """The counts `sampled_tokens`, `decode_steps`, `drafted_tokens` and `accepted_tokens`."""
        self.drafter = Drafter()
        self.say: Callable[[str], None] = show
        if spec.has_lora:
            # Unsloth may have loaded a quantised copy, but the adapter must name the model that the
            # user asked for.
            model.peft_config["default"].base_model_name_or_path = spec.model
        trains_all = spec.full_training and spec.lora_rank
        self.live = dict(model.named_parameters()) if trains_all else lora_weights(model)
        # A fresh LoRA changes nothing, so this snapshot is the model as it was published.
        self.base_weights = self.snapshot()
        self.frozen = self.read_adapter(spec.frozen) if spec.frozen else None
        """The adapter of the frozen opponent, if there is one."""
        if spec.adapter:
            self.restore(self.read_adapter(spec.adapter))

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def sampling(self) -> AbstractContextManager[None]:
        """Keep the model ready to sample until the block ends. Do not train inside the block."""

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """Enclose one step's sampling and gradient, so that a backend can reuse work."""
        yield

    @contextmanager
    def drafting(self, drafter: Drafter) -> Iterator[None]:
        """Let the sampler check this drafter's guesses until the block ends."""
        self.drafter = drafter
        try:
            yield
        finally:
            self.drafter = Drafter()

    @abstractmethod
    def train_mode(self) -> None: ...

    @abstractmethod
    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Completion]: ...

    @abstractmethod
    def scorer(self, trainer: Any) -> Scorer:
        """Return a scorer for a stage's trainer.

        With None, return one for use without a gradient.
        """

    @cached_property
    def reader(self) -> Scorer:
        return self.scorer(None)

    @property
    def plain_scorer(self) -> Scorer:
        """A scorer that gives gradients without first running the trial of prefix sharing."""
        return self.reader

    def read(self, samples: Sequence[Sample], temperature: float) -> list[float]:
        """Return the log-probability of each whole answer."""
        logprobs = self._read(samples, temperature)
        self.decoded.update(decode_steps=1)
        sums: list[float] = torch.stack([logprobs[i].sum() for i in range(len(samples))]).tolist()
        return sums

    def _read(self, samples: Sequence[Sample], temperature: float) -> BySample:
        self.train_mode()
        return self.reader.logprobs(samples, temperature)

    def exchange(
        self, requests: Mapping[int, Request], temperature: float, max_tokens: int
    ) -> dict[int, Completion]:
        """Add requests to those that are running, and return as soon as any has its answer.

        Only a backend that samples with vLLM supports this.
        """
        raise NotImplementedError

    @property
    def samples_with_vllm(self) -> bool:
        return False

    @property
    def checks_drafts(self) -> bool:
        return self.spec.drafts is not False

    @property
    def takes_unsloth_loss(self) -> bool:
        """Whether SFT and GRPO go through Unsloth's `compute_loss` in place of `scorer`."""
        return False

    def export_source(self) -> str:
        """Return the name or path of the model that the export is made from.

        Its weights are available locally once this returns.
        """
        return self.spec.model

    def export(self, folder: Path, precision: str) -> None:
        """Write the weights with the live adapter merged in, in `16bit` or `fp32`."""
        dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        (self._save_merged if self.spec.has_lora else self._save_whole)(folder, dtype)

    @abstractmethod
    def _save_merged(self, folder: Path, dtype: torch.dtype) -> None: ...

    def release_memory(self) -> None:
        """Release cached GPU memory, so that another process can use it."""
        torch.cuda.empty_cache()

    @property
    def head(self) -> torch.Tensor:
        weight: torch.Tensor = self.model.get_output_embeddings().weight
        return weight

    def switch(self, slot: int, weights: Weights) -> None:
        """Switch to another player's adapter while sampling."""
        self.restore(weights)

    @contextmanager
    def player(
        self, temperature: float, weights: Weights | None = None, max_tokens: int | None = None
    ) -> Iterator[ModelPlayer]:
        with self.players(temperature, [weights], max_tokens) as [player]:
            yield player

    @contextmanager
    def players(
        self, temperature: float, adapters: Sequence[Weights | None], max_tokens: int | None = None
    ) -> Iterator[list[ModelPlayer]]:
        """Yield a player for each adapter. None stands for the live adapter.

        Each player swaps its adapter in before it answers. The sampler is woken only when it is
        needed, because on a GPU the scoring of legal moves uses the sampler's memory.
        """
        spec, awake = self.spec, ExitStack()
        live = self.snapshot() if len(adapters) > 1 else {}
        limit = max_tokens or spec.max_answer_tokens
        state = 0, False

        def make_ready(slot: int, samples: bool) -> None:
            nonlocal state
            if samples and not state[1]:
                awake.enter_context(self.sampling())
            elif not samples:
                awake.close()
            if len(adapters) > 1 and state != (slot, samples):
                self.switch(slot, adapters[slot] or live)
            state = slot, samples

        @self.stopwatch.part("sampling")
        def sample(slot: int, requests: Sequence[Request]) -> list[Completion]:
            make_ready(slot, samples=True)
            return self.sample(requests, temperature, limit)

        @self.stopwatch.part("sampling")
        def exchange(requests: Mapping[int, Request]) -> dict[int, Completion]:
            make_ready(0, samples=True)
            return self.exchange(requests, temperature, limit)

        @self.stopwatch.part("sampling")
        def read(slot: int, samples: Sequence[Sample]) -> list[float]:
            make_ready(slot, samples=self.reads_while_sampling)
            return self.read(samples, temperature)

        # Streaming is off with several adapters, since only one can be loaded at a time. It is also
        # off for greedy decoding, whose answers are shared between matches.
        streams = self.samples_with_vllm and len(adapters) == 1 and temperature > 0
        with self.using(adapters[0] or live or None), awake:
            yield [
                ModelPlayer(
                    self.chat,
                    partial(sample, slot),
                    longest_prompt=spec.context - spec.max_answer_tokens,
                    greedy_answers=None if temperature else {},
                    stream=exchange if streams else None,
                    read=partial(read, slot),
                )
                for slot in range(len(adapters))
            ]

    def as_turn(self, text: str) -> Turn:
        """Return a scripted answer as if it had been sampled."""
        return self.chat.turn([], self.chat.as_sampled(text))

    def save_adapter(self, folder: Path, weights: Weights | None = None) -> None:
        with self.using(weights):
            if self.spec.has_lora:
                self.model.save_pretrained(str(folder), save_embedding_layers=False)
            else:
                self._save_whole(folder, self.model.dtype)
        if self.chat.adapter_template:
            write_template(folder, self.chat.adapter_template)

    def _save_whole(self, folder: Path, dtype: torch.dtype) -> None:
        """Save all the weights in one file, with the published configuration.

        The live configuration is not used, because TRL alters it.
        """
        folder.mkdir(exist_ok=True)
        weights = {name: weight.detach().to("cpu", dtype) for name, weight in self.live.items()}
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        AutoConfig.from_pretrained(self.spec.model, dtype=dtype).save_pretrained(folder)
        AutoTokenizer.from_pretrained(self.spec.model).save_pretrained(folder)
        GenerationConfig(eos_token_id=sorted(self.chat.stop_ids)).save_pretrained(folder)

    def read_adapter(self, folder: str) -> Weights:
        return read_adapter(folder, self.base_weights, self.chat, self.spec)
