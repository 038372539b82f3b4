"""The model writes the requested kind of character. It can learn this from scratch in seconds."""

import string
from collections.abc import Mapping
from dataclasses import dataclass

from playtune import Control, Game, Match, Outcome, Split, Step

LENGTH = 8
KINDS = {"digits": string.digits, "marks": "!#$%&*+-=?"}
_SPLITS = ("train", "validation", "final")
# No training prompt has one of these letters as its name, in upper or lower case.
_UNUSED_LETTERS = "cfilorux"


@dataclass(frozen=True)
class Request(Match):
    wording: str
    kind: str

    def begin(self) -> Step:
        return Step({0: [{"role": "user", "content": self.wording}]})

    def step(self, moves: Mapping[int, str]) -> Step:
        right = sum(character in KINDS[self.kind] for character in moves[0][:LENGTH])
        action = f"{right} of {LENGTH} are {self.kind}"
        return Step(outcomes={0: Outcome(score=right / LENGTH, action=action, unit=self.wording)})


class Symbols(Game):
    group_rows: bool = True
    """Whether names that differ only in letter case count as the same, as they do in the verdict.
    """

    def names(self, split: Split) -> list[str]:
        """Return the names with which the prompts of a split begin."""
        if split == "final" and self.group_rows:
            return [first + second for first in _UNUSED_LETTERS for second in _UNUSED_LETTERS]
        return [*string.ascii_letters[_SPLITS.index(split) :: len(_SPLITS)]]

    def match(self, split: Split, seed: int) -> Request:
        cycle, kind_index = divmod(seed, len(KINDS))
        kind, names = list(KINDS)[kind_index], self.names(split)
        return Request(f"{names[cycle % len(names)]}: " + " ".join([kind] * LENGTH), kind)

    def best_score(self) -> float:
        return 1.0

    def controls(self) -> list[Control]:
        return [Control("always_digits", lambda _: "0" * LENGTH)]
