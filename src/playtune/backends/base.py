"""What the stages need of a backend, and the adapter handling that both backends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

from playtune.backends.scorer import Scorer
from playtune.config.settings import Settings
from playtune.errors import BadInput
from playtune.model.chat import Chat
from playtune.model.player import ModelPlayer
from playtune.model.rows import Answer, Request
from playtune.runs.terminal import show
from playtune.stopwatch import Stopwatch

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

Weights = dict[str, torch.Tensor]


class Backend(ABC):
    """One model with one LoRA adapter, loaded once for all stages."""

    def __init__(self, settings: Settings, model: Any, tokenizer: Any) -> None:
        self.settings = settings
        self.model = model
        self.stopwatch = Stopwatch()
        self.say: Callable[[str], None] = show
        self.chat = Chat(tokenizer, model.generation_config.eos_token_id)
        # Unsloth may have loaded a quantised twin; the adapter must name what was asked for.
        model.peft_config["default"].base_model_name_or_path = settings.model
        # A fresh LoRA changes nothing, so this is the model as it was published.
        self.base_weights = self.snapshot()
        if settings.adapter:
            self._load_adapter(settings.adapter)

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def sampling(self) -> AbstractContextManager[None]:
        """Holds the model ready to sample. Nothing may train inside it."""

    @abstractmethod
    def train_mode(self) -> None: ...

    @abstractmethod
    def sample(self, requests: Sequence[Request], temperature: float) -> list[Answer]: ...

    @abstractmethod
    def scorer(self, trainer: Any) -> Scorer:
        """For one stage."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Writes the model with the live adapter merged in, in 16 bits."""

    @contextmanager
    def player(self, temperature: float, weights: Weights | None = None) -> Iterator[ModelPlayer]:
        @self.stopwatch.part("sampling")
        def sample(requests: Sequence[Request]) -> list[Answer]:
            return self.sample(requests, temperature)

        with self.using(weights), self.sampling():
            yield ModelPlayer(
                self.chat,
                sample,
                longest_prompt=self.settings.context - self.settings.max_answer_tokens,
                greedy_answers=None if temperature else {},
            )

    # Snapshots stay outside PEFT: a second adapter there turns off Unsloth's fastest sampling.
    def snapshot(self) -> Weights:
        live = get_peft_model_state_dict(self.model, save_embedding_layers=False)
        return {name: weight.detach().to("cpu", copy=True) for name, weight in live.items()}

    def restore(self, weights: Weights) -> None:
        set_peft_model_state_dict(self.model, dict(weights))

    @contextmanager
    def using(self, weights: Weights | None) -> Iterator[None]:
        """Puts other weights in the live adapter for a while."""
        if weights is None:
            yield
            return
        live = self.snapshot()
        self.restore(weights)
        try:
            yield
        finally:
            self.restore(live)

    def save_adapter(self, folder: Path) -> None:
        self.model.save_pretrained(str(folder), save_embedding_layers=False)

    def _load_adapter(self, folder: str) -> None:
        try:
            weights = load_peft_weights(folder, device="cpu")
        except Exception as error:
            raise BadInput(f"The adapter in {folder} cannot be read: {error}") from error
        shapes = {name: weight.shape for name, weight in weights.items()}
        if shapes != {name: weight.shape for name, weight in self.base_weights.items()}:
            raise BadInput(
                f"The adapter in {folder} is not a LoRA of rank {self.settings.lora_rank} on the "
                f"seven projections of {self.settings.model}. Check --model and lora_rank."
            )
        self.restore(weights)


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Turns a wrong name, a missing folder or a dead network into one message."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"The model {model} cannot be loaded: {cause}\n"
            "Check the name or path given to --model, and the network."
        ) from error
