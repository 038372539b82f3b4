from typing import ClassVar

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from playtune import Game, Match, Outcome, Step, Turn
from playtune.games.loop import play
from playtune.training.advantages import group_advantages


class Countdown(Match):
    """Seats alternate, and whoever makes the last move wins."""

    def __init__(self, length):
        self.length, self.talk = length, [{"role": "user", "content": "go"}]

    def begin(self):
        return Step({0: self.talk})

    def step(self, moves):
        [(seat, text)] = moves.items()
        self.talk.append({"role": "user", "content": text})
        if len(self.talk) <= self.length:
            return Step({1 - seat: self.talk})
        return Step(outcomes={seat: Outcome(score=1), 1 - seat: Outcome(score=0)})


class TwoSeats(Game):
    seats: ClassVar[int] = 2

    def match(self, split, seed):
        return Countdown(seed)


class Recorder:
    def __init__(self, text):
        self.text, self.calls = text, []

    def answer(self, decisions):
        self.calls.append([each.seed for each in decisions])
        return [Turn(each.messages, self.text) for each in decisions]


def test_matches_of_two_seats_and_unequal_length_run_side_by_side():
    first, second = Recorder("a"), Recorder("b")
    episodes = play(TwoSeats(), "train", [3, 2, 2], [first, second], sampling_seed=0)
    assert [(each.seed, each.seat, each.score, len(each.turns)) for each in episodes[:4]] == [
        (3, 0, 1, 2),
        (3, 1, 0, 1),
        (2, 0, 0, 1),
        (2, 1, 1, 1),
    ]
    assert [len(call) for call in first.calls + second.calls] == [3, 1, 3]
    assert len({seed for call in first.calls + second.calls for seed in call}) == 7
    seen = [[message["content"] for message in turn.messages] for turn in episodes[0].turns]
    assert seen == [["go"], ["go", "a", "b"]]


def test_advantages_on_a_worked_example():
    rewards = np.array([[0.0, 2.0], [10.0, 24.0]])
    assert group_advantages(rewards, "none").tolist() == [[-1, 1], [-7, 7]]
    assert group_advantages(rewards, "group").tolist() == [[-1, 1], [-1, 1]]
    assert group_advantages(rewards, "batch").tolist() == [[-0.2, 0.2], [-1.4, 1.4]]


@settings(derandomize=True, deadline=None)
@given(arrays(float, (3, 1), elements=st.floats(-1e6, 1e6)), st.sampled_from(["batch", "group"]))
def test_rounding_in_a_flat_group_is_no_advantage(levels, scale):
    assert not group_advantages(levels.repeat(7, axis=1), scale).any()
