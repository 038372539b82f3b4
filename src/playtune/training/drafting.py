"""Keeps a stage's drafter up to date, and decides by a timed trial whether vLLM uses it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from playtune.games.types import Episode
from playtune.models.backends.base import Backend
from playtune.models.drafts import Drafter
from playtune.models.samples import Request


@dataclass
class Drafting:
    backend: Backend
    temperature: float
    clock: Callable[[], float] = time.perf_counter
    drafter: Drafter = field(default_factory=Drafter)
    is_faster: bool | None = None
    """The result of the trial, if there has been one."""

    @property
    def in_use(self) -> Drafter:
        """The drafter for the next rollout. It is empty if drafts are off, or still on trial."""
        return self.drafter if self.is_faster or not self.backend.samples_with_vllm else Drafter()

    def after_rollout(self, episodes: Sequence[Episode]) -> None:
        turns = [turn for episode in episodes for turn in episode.turns if not turn.legal]
        if not (turns and self.backend.checks_drafts):
            return
        # The trial comes before the drafter has seen these prompts' answers.
        if self.backend.samples_with_vllm and self.is_faster is None and self.drafter.answers:
            prompts = [turn.prompt_ids for turn in turns[: len(episodes)]]
            self._trial([Request(prompt, seed) for seed, prompt in enumerate(prompts)])
        self.drafter = Drafter() if self.is_faster is False else self.drafter.after(turns)

    def _trial(self, requests: Sequence[Request]) -> None:
        seconds = []
        with self.backend.player(self.temperature) as player:
            # The first of the three runs compiles the kernels, and fills the prefix cache.
            for drafter in (self.drafter, self.drafter, Drafter()):
                with self.backend.drafting(drafter):
                    began = self.clock()
                    player.sample(requests)
                    seconds.append(self.clock() - began)
        speed = seconds[2] / seconds[1]
        self.is_faster = speed > 1
        self.backend.say(
            f"  Drafts are {'on' if self.is_faster else 'off'}: with them, vLLM samples at "
            f"{speed:.2f} times the speed."
        )

    def state_dict(self) -> dict[str, Any]:
        """Return what an exact resume needs, since drafts change rounding and random draws."""
        return {"answers": self.drafter.answers, "is_faster": self.is_faster}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.backend.checks_drafts:
            self.drafter, self.is_faster = Drafter(state["answers"]), state["is_faster"]
