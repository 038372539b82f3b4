"""Compares an export's predictions and answers with those of the model that the verdict judged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from playtune.checks.exported import Exported, ReloadingFailed, with_export
from playtune.games import tools
from playtune.games.loop import Decision
from playtune.games.types import Messages, Turn
from playtune.models.backends.base import Backend
from playtune.models.samples import Ids, common_length
from playtune.models.weights import Weights, adapter_distance

MOST_PROMPTS = 32
_FEWEST_ANSWERS = 4
_WEIGHTS_TIMES_ANSWERS = 10**9  # A small model therefore has all of its answers checked.
_EXAMPLES, _ANSWER_TOKENS = 4, 64
_REAL_PART = 0.1
# Rounding alone can swap the order of two tokens whose logits are this close.
_TIES = {"fp32": 1e-3, "16bit": 0.5}

Repetition = Literal["same", "tied", "different"]


@dataclass
class ExportComparison:
    distances: dict[str, float] | None = None
    """The distances of the `merged`, `base` and `start` models from the final adapter."""
    answers: Counter[Repetition] = field(default_factory=Counter)
    fault: str | None = None
    """A defect that precision does not explain, worded to follow "The merged model"."""
    unverified: str | None = None

    @property
    def trained(self) -> float:
        """Return how far training moved the model, counted from the warm start if there was one."""
        assert self.distances
        return self.distances.get("start", self.distances["base"])

    @property
    def loses_training(self) -> bool:
        return bool(self.distances and self.distances["merged"] > _REAL_PART * self.trained > 0)


class ExportCheck:
    """Stores the judged model's answers to some conversations, to compare exports with them."""

    def __init__(
        self, backend: Backend, conversations: Sequence[Messages], start: Weights, scratch: Path
    ) -> None:
        self._backend, settings = backend, backend.spec
        self.judged_in = settings.judged_precision
        with backend.player(0.0) as player:
            turns = player.answer(
                [Decision(messages, 0) for messages in conversations[:MOST_PROMPTS]]
            )
        weights = sum(parameter.numel() for parameter in backend.model.parameters())
        count = max(_WEIGHTS_TIMES_ANSWERS // weights, _FEWEST_ANSWERS)
        # Rounding first changes the answers that the model is least confident of.
        ranked = sorted(filter(None, turns), key=lambda turn: min(turn.sampler_logprobs))
        self._turns = ranked[:count]
        adapters = {"final": (final := backend.snapshot())}
        ends = (final, backend.base_weights)
        if settings.has_lora and all(adapter_distance(start, end) for end in ends):
            adapters["start"] = start
        self._adapters = {name: str(scratch / name) for name in adapters}
        for name, adapter in adapters.items():
            backend.save_adapter(scratch / name, adapter)

    def compare(self, folder: Path, precision: str) -> ExportComparison:
        try:
            return with_export(folder, self._backend, partial(self._compare, precision))
        except ReloadingFailed as failure:
            if failure.is_broken:
                return ExportComparison(fault=f"does not load ({failure})")
            return ExportComparison(unverified=str(failure))

    def _compare(self, precision: str, exported: Exported) -> ExportComparison:
        base = self._backend.export_source()
        examples = [self._example(turn) for turn in self._turns[:_EXAMPLES]]
        comparison = ExportComparison(
            exported.ask("distances", base=base, adapters=self._adapters, examples=examples)
        )
        tie, chat = max(_TIES[precision], _TIES[self.judged_in]), self._backend.chat
        is_sampled = bool(self._backend.spec.eval_temperature)
        for turn in self._turns:
            messages, schemas = tools.apart(turn.messages)
            reply = exported.ask(
                "repeat",
                messages=messages,
                tools=schemas,
                judged=turn.answer_ids,
                greedy=is_sampled,
            )
            prompt, answer, lead = tuple(reply["prompt"]), tuple(reply["answer"]), reply["lead"]
            if fault := self._fault(turn, prompt, answer, lead):
                comparison.fault = fault
                break
            is_same = chat.answer_text(answer) == turn.text
            comparison.answers["same" if is_same else "tied" if lead <= tie else "different"] += 1
        return comparison

    def _example(self, turn: Turn) -> tuple[Ids, Ids]:
        """Split a turn into a context and the end of its answer, which holds the decision."""
        answer, pad = turn.answer_ids, self._backend.chat.tokenizer.pad_token_id
        if pad in answer:  # Unsloth zeroes the pad token's embedding, in the export too.
            answer = answer[: answer.index(pad) + 1]
        return turn.prompt_ids + answer[:-_ANSWER_TOKENS], answer[-_ANSWER_TOKENS:]

    def _fault(self, turn: Turn, prompt: Ids, answer: Ids, lead: float | None) -> str | None:
        """Describe a difference from the judged model that rounding cannot explain, if any."""
        decode = self._backend.chat.tokenizer.decode
        if prompt != turn.prompt_ids:
            first = common_length(prompt, turn.prompt_ids)
            ours, judged = (decode(ids[first : first + 16]) for ids in (prompt, turn.prompt_ids))
            return f"has another chat template: a prompt has {ours!r} in place of {judged!r}"
        if lead is None and answer != turn.answer_ids:
            return (
                f"does not stop where the judged model did: it writes {len(answer)} tokens in "
                f"place of {len(turn.answer_ids)}"
            )
        if lead is not None and lead < 0:
            return "does not decode as the judged model did: it did not choose its likeliest token"
        return None
