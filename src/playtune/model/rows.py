"""What samplers and losses exchange: token ids, never text."""

from dataclasses import dataclass

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Request:
    prompt: Ids
    seed: int


@dataclass(frozen=True)
class Row:
    """An answer to learn from. Only its own tokens get loss."""

    prompt: Ids
    answer: Ids
    advantage: float = 1.0
    old_logprobs: tuple[float, ...] | None = None
    """Under the policy that sampled it; needed only when that policy has moved on."""
    reference_logprobs: tuple[float, ...] | None = None

    @property
    def ids(self) -> Ids:
        return self.prompt + self.answer
