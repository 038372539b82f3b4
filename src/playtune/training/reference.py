"""The KL's reference policy. It is frozen, so each answer's log-probabilities are cached."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from playtune.models.backends.base import Backend, BySample
from playtune.models.samples import Logprobs, Sample
from playtune.models.weights import Weights

MOST_KEPT_TOKENS = 100_000


class KlReference:
    def __init__(
        self, backend: Backend, weights: Weights, read: Callable[[Sequence[Sample]], BySample]
    ) -> None:
        self._backend, self.weights, self._read = backend, weights, read
        self.known: OrderedDict[int, Logprobs] = OrderedDict()
        """Cached log-probabilities by a hash of prompt and answer, least recently used first.

        Checkpoints save this cache, because an answer that is scored again in a different batch
        gets different rounding.
        """

    def renew(self) -> None:
        """Make the current weights the reference."""
        self.weights = self._backend.snapshot()
        self.known.clear()

    def logprobs(self, samples: Sequence[Sample]) -> list[Logprobs]:
        keys = [hash((sample.prompt, sample.answer)) for sample in samples]
        uncached = {
            key: sample for key, sample in zip(keys, samples, strict=True) if key not in self.known
        }
        if uncached:
            with self._backend.stopwatch.part("reference"), self._backend.using(self.weights):
                logprobs = self._read(list(uncached.values()))
            self.known |= {
                key: tuple(logprobs[index].tolist()) for index, key in enumerate(uncached)
            }
        for key in keys:
            self.known.move_to_end(key)
        wanted, kept = [self.known[key] for key in keys], sum(map(len, self.known.values()))
        while kept > MOST_KEPT_TOKENS:
            kept -= len(self.known.popitem(last=False)[1])
        return wanted
