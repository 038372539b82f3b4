"""The watchdog on a distillation's answers."""

from collections.abc import Sequence

from playtune.checks.findings import Findings
from playtune.config.settings import Distill
from playtune.distilling.answers import is_looping, turns_of
from playtune.games.types import Episode
from playtune.training.trainer import Scalars

_WINDOW = 32  # answers
_MOSTLY, _MANY = 0.9, 0.25
_NO_DISTANCE = 1e-6
NOTHING_TO_LEARN = (
    "The student already equals its teacher, so there is nothing to learn. "
    "Check --teacher, --model and --adapter."
)


class StudentWatch:
    def __init__(self, findings: Findings, state: dict[str, int]) -> None:
        self._findings, self._seen = findings, dict(state)

    def state(self) -> dict[str, int]:
        return dict(self._seen)

    def watch_answers(self, stage: Distill, step: int, episodes: Sequence[Episode]) -> None:
        turns = turns_of(episodes)
        loops = [turn for turn in turns if is_looping(turn.answer_ids)]
        counts = {
            "answers": len(turns),
            "loops": len(loops),
            "dropped": stage.drop_truncated * sum(turn.truncated for turn in turns),
        }
        seen = self._seen = {name: self._seen.get(name, 0) + new for name, new in counts.items()}
        if seen["answers"] < _WINDOW:
            return
        self._seen, example = {}, f"\nOne answer: {loops[0].text!r:.500}" if loops else ""
        if seen["loops"] > _MANY * seen["answers"]:
            self._findings.report(
                "looping",
                f"{seen['loops']} of the last {seen['answers']} answers loop. A teacher goes along "
                "with a loop, so reverse_kl can fall while the student gets worse. Raise "
                f"gold_weight, or lower the learning rate.{example}",
            )
        if seen["dropped"] > _MANY * seen["answers"]:
            is_dead = seen["dropped"] > _MOSTLY * seen["answers"] and not stage.gold_weight_at(step)
            (self._findings.report if is_dead else self._findings.warn)(
                "truncation",
                f"{seen['dropped']} of the last {seen['answers']} answers hit the cap and were "
                "dropped. Raise max_answer_tokens, or pass --set distill.drop_truncated=false.",
            )

    def watch_first_step(self, scalars: Scalars) -> None:
        """Adam would blow rounding errors up into steps, which would pass for learning."""
        distances = [scalars[name] for name in ("reverse_kl", "gold_loss") if name in scalars]
        if distances and max(map(abs, distances)) < _NO_DISTANCE:
            self._findings.report("no_update", NOTHING_TO_LEARN)
