"""The critic: a second adapter with a value head, read at an observation's last token."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
import torch
from torch.nn.functional import huber_loss

from playtune.games.types import Episode
from playtune.models.backends.base import Backend
from playtune.models.samples import Ids, Sample
from playtune.models.weights import Weights
from playtune.training.advantages import Array

# The head's output is amplified, because it starts at zero and has LoRA's learning rate.
HEAD_GAIN = 30

TurnIndex = tuple[int, int, int]
"""The indices of a match, a seat and a round."""


class Critic:
    def __init__(self, backend: Backend, adapter: Weights, head: Weights) -> None:
        self._backend, self.adapter, self.head = backend, adapter, head

    @staticmethod
    def fresh_head(backend: Backend) -> Weights:
        width = backend.model.get_input_embeddings().embedding_dim
        return {"weight": torch.zeros(width), "bias": torch.zeros(())}

    def estimate(
        self, matches: Sequence[Sequence[Episode]], returns: Array
    ) -> tuple[Array, dict[TurnIndex, Ids]]:
        """Return values in the shape of `returns`, and the prompts that they came from."""
        # Each round is valued at its first prompt. A scripted player's prompts are valued too.
        prompts = {
            (match, episode.seat, turn.round): turn.prompt_ids
            or self._backend.chat.prompt_ids(turn.messages)
            for match, episodes in enumerate(matches)
            for episode in episodes
            for turn in reversed(episode.turns)
        }
        self.start_at(fmean(returns[place] for place in prompts))
        by_prompt = self.values(list(prompts.values()))
        prompts = {place: prompt for place, prompt in prompts.items() if prompt in by_prompt}
        # A round in which a seat has no prompt takes the value of the seat's next round that has
        # one, or 0 if there is none.
        values = np.zeros(returns.shape)
        for (match, seat, number), prompt in sorted(prompts.items(), reverse=True):
            values[match, seat, : number + 1] = by_prompt[prompt]
        return values, prompts

    @torch.no_grad()
    def start_at(self, value: float) -> None:
        """Make an untrained head predict `value`.

        Starting from zero, the head would take many steps to reach even the mean return.
        """
        if not any(weight.any() for weight in self.head.values()):
            self.head["bias"].fill_(value / HEAD_GAIN)

    @torch.no_grad()
    def values(self, prompts: Sequence[Ids]) -> dict[Ids, float]:
        """Return the value of each prompt that fits the context.

        Only a scripted player's prompt can be longer than the context.
        """
        fitting = {prompt for prompt in prompts if len(prompt) <= self._backend.spec.context}
        with self._backend.using(self.adapter):
            return {
                prompt: value
                for batch, values in self._passes(sorted(fitting))
                for prompt, value in zip(batch, values.tolist(), strict=True)
            }

    def losses(self, targets: Sequence[tuple[Ids, float]]) -> Iterator[torch.Tensor]:
        """Yield each pass's part of the mean Huber loss.

        The critic's adapter must be swapped in.
        """
        by_prompt = defaultdict(list)
        for prompt, target in targets:
            by_prompt[prompt].append(target)
        for prompts, values in self._passes(sorted(by_prompt)):
            counts = torch.tensor(
                [len(by_prompt[prompt]) for prompt in prompts], device=values.device
            )
            wanted = values.new_tensor(
                [target for prompt in prompts for target in by_prompt[prompt]]
            )
            loss = huber_loss(values.repeat_interleave(counts), wanted, reduction="sum")
            yield loss / len(targets)

    def _passes(self, prompts: list[Ids]) -> Iterator[tuple[list[Ids], torch.Tensor]]:
        self._backend.train_mode()
        samples = [Sample(prompt, (0,)) for prompt in prompts]
        for indices, states in self._backend.plain_scorer.answer_states(samples):
            # The features have unit length, so that one learning rate suits the head of any model.
            features = torch.nn.functional.normalize(states.float(), dim=-1)
            values = HEAD_GAIN * (features @ self.head["weight"] + self.head["bias"])
            yield [prompts[index] for index in indices], values
