"""What one seat is shown: a conversation that grows, or each observation by itself."""

from dataclasses import dataclass, field

from playtune.games.types import Messages


@dataclass
class Dialogue:
    """Without `growing`, equal observations make equal prompts, which are computed only once."""

    rules: str
    growing: bool = True
    _history: Messages = field(default_factory=list, init=False)

    def ask(self, observation: str) -> Messages:
        """The messages for this seat's next move."""
        earlier = self._history if self.growing else []
        self._history = [*earlier, {"role": "user", "content": _inert(observation)}]
        return [{"role": "system", "content": self.rules}, *self._history]

    def answered(self, move: str) -> None:
        self._history.append({"role": "assistant", "content": _inert(move)})


def _inert(text: str) -> str:
    """A player who writes `<|im_start|>` must not open a turn in anyone's prompt."""
    return text.replace("<|", "< |")
