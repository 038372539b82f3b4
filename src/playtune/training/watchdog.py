"""Stops training that cannot work. It judges raw rewards, since loss and gradient mislead."""

from playtune.errors import Stopped
from playtune.training.advantages import flat_groups
from playtune.training.rollout import Rollout


class Watchdog:
    """Follows a run until its first group with something to learn from.

    After that, flat groups are as likely to mean a solved task as a dead one.
    """

    def __init__(self) -> None:
        self._dead_groups = 0
        self._has_seen_signal = False

    def watch(self, rollout: Rollout) -> None:
        self._has_seen_signal |= any(row.advantage for row in rollout.rows())
        self._dead_groups += rollout.stage.groups
        limit = rollout.stage.dead_group_limit
        if not self._has_seen_signal and limit and self._dead_groups >= limit:
            raise Stopped(
                f"The first {self._dead_groups} groups gave nothing to learn from. "
                f"{_likely_cause(rollout)}\nOne answer: {rollout.episodes[0].text!r}\n"
                f"The game read it as: {rollout.episodes[0].action}\n"
                "To go on regardless, pass --set grpo.dead_group_limit=0."
            )


def _likely_cause(rollout: Rollout) -> str:
    episodes, size = rollout.episodes, rollout.stage.group_size
    all_cut = all(turn.truncated for episode in episodes for turn in episode.turns)
    if all_cut and rollout.stage.mask_truncated:
        return (
            "Every answer was cut off and discarded: raise max_answer_tokens or add a warm start."
        )
    if not any(episode.valid for episode in episodes):
        return "No answer was valid: add a warm start, or make it longer with sft.steps."
    if all(each.text == episodes[index - index % size].text for index, each in enumerate(episodes)):
        return (
            "A group's answers are all the same: raise grpo.temperature or shorten the warm start."
        )
    if flat_groups(rollout.total).all():
        return f"Different answers get the same reward: check {', '.join(rollout.rewards)}."
    return "Only answers that were cut off differ in reward: raise max_answer_tokens."
