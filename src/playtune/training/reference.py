"""The policy that a KL term pulls towards. It is frozen, so it reads each answer only once."""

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
        """By a hash of prompt and answer, with the latest used last. Checkpoints hold it, since
        an answer that is read in another batch rounds otherwise."""

    def renew(self) -> None:
        """Make the present weights the reference."""
        self.weights = self._backend.snapshot()
        self.known.clear()

    def logprobs(self, samples: Sequence[Sample]) -> list[Logprobs]:
        keys = [hash((sample.prompt, sample.answer)) for sample in samples]
        new = {key: each for key, each in zip(keys, samples, strict=True) if key not in self.known}
        if new:
            with self._backend.stopwatch.part("reference"), self._backend.using(self.weights):
                found = self._read(list(new.values()))
            self.known |= {key: tuple(found[index].tolist()) for index, key in enumerate(new)}
        for key in keys:
            self.known.move_to_end(key)
        wanted, kept = [self.known[key] for key in keys], sum(map(len, self.known.values()))
        while kept > MOST_KEPT_TOKENS:
            kept -= len(self.known.popitem(last=False)[1])
        return wanted
