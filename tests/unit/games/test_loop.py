import random
from typing import ClassVar

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from playtune import Game, Match, Outcome, Step, Turn
from playtune.games.loop import Exchanging, play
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


class Echo:
    def answer(self, decisions):
        return [Turn(each.messages, str(each.seed)) for each in decisions]


class Tardy(Echo, Exchanging):
    """Answers a few of its open decisions at a time, in any order."""

    def __init__(self, seed):
        self.open, self.rng = [], random.Random(seed)

    def exchange(self, decisions):
        self.open += decisions
        self.rng.shuffle(self.open)
        count = self.rng.randint(1, 3)
        now, self.open = self.open[:count], self.open[count:]
        return list(zip(now, self.answer(now), strict=True))


class Together(Countdown):
    """Both seats move at once."""

    def begin(self):
        return Step({0: self.talk, 1: self.talk})

    def step(self, moves):
        self.talk.append({"role": "user", "content": moves[0] + moves[1]})
        is_over = len(self.talk) > self.length
        return Step(outcomes=dict.fromkeys(moves, Outcome(score=0))) if is_over else self.begin()


class Either(TwoSeats):
    def match(self, split, seed):
        return (Together if seed % 2 else Countdown)(seed)


@given(st.integers(0, 999), st.lists(st.integers(2, 7), max_size=9))
@settings(max_examples=50, deadline=None, derandomize=True)
def test_the_order_of_answers_changes_no_episode(seed, lengths):
    expected, one = play(Either(), "train", lengths, [Echo(), Echo()], 0), Tardy(seed)
    for players in ([one, one], [Echo(), one], [one, Tardy(seed + 1)]):
        assert play(Either(), "train", lengths, players, 0) == expected
