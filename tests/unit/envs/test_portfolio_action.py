import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import portfolio

action = portfolio("action")
THREE_TO_ONE = action.Action((0.25, 0.75, 0.0, 0.0, 0.0))


@pytest.mark.parametrize(
    "answer",
    [
        '{"weights": {"OIL": 3, "TECH": 1}}',
        '{"weights": [0.25, 0.75, 0, 0, 0]}',
        '{"weights": [25, 75, -10, 0, 0], "tech_bet": "status_quo", "put_hedge": 0}',
        '<reasoning>Not {"weights": {"BONDS": 1}}</reasoning> {"weights": [1, 3, 0, 0, 0]}',
        'Here:\n```json\n{\n  "weights": {"OIL": 3, "TECH": 1}\n}\n```\nGood luck {"x": 1} {',
        '{"weights": {"GREEN": 1}} No, rather {"weights": {"OIL": 3, "TECH": 1}}',
        '{"weights": {"OIL": 1.5e308, "TECH": 0.5e308}}',
    ],
)
def test_ways_to_say_the_same_action(answer):
    parsed = action.parse_action(answer)
    assert parsed.weights == pytest.approx(THREE_TO_ONE.weights)
    assert (parsed.put_hedge, parsed.tech_bet) == (0, "status_quo")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("", "no JSON"),
        ('<reasoning>{"weights": {"OIL": 1}}</reasoning>', "no JSON"),
        ('<reasoning>Maybe {"weights": {"OIL": 1}}, but then', "not closed"),
        ('{"weights": {"OIL": 1}', "no JSON"),
        ('{"weights": {"GOLD": 1}}', "unknown asset 'GOLD'"),
        ('{"weights": {"OIL": 1}, "hedge": 0.05}', "unknown field 'hedge'"),
        ('{"weights": {"OIL": 1, "OIL": 2}}', "twice"),
        ('{"weights": [1, 1]}', "list of five"),
        ('{"weights": {"OIL": 0, "TECH": -1}}', "above zero"),
        ('{"weights": {"OIL": NaN}}', "finite"),
        ('{"weights": {"OIL": ' + "9" * 5000 + "}}", "finite"),
        ('{"weights": {"OIL": true}}', "finite"),
        ('{"weights": {"OIL": 1}, "put_hedge": 0.06}', "between 0 and 0.05"),
        ('{"weights": {"OIL": 1}, "infra_commit": -0.1}', "between 0 and 0.2"),
        ('{"weights": {"OIL": 1}, "tech_bet": ["x"]}', "tech_bet must"),
        ('{"weights": ' + "[" * 40_000, "nested|no JSON"),
        ("x" * 50_001, "longer than"),
    ],
    ids=lambda value: value[:40],
)
def test_an_invalid_answer_is_refused_with_its_cause(answer, cause):
    with pytest.raises(action.InvalidAction, match=cause):
        action.parse_action(answer)


leaves = st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(action.BETS)
keys = st.sampled_from(["weights", "tech_bet", *action.LIMITS, *action.ASSETS])
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner))
nearly_actions = st.fixed_dictionaries(
    {"weights": st.lists(st.floats(), min_size=5, max_size=5) | values},
    optional={"put_hedge": values, "tech_bet": values},
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text() | nearly_actions.map(json.dumps))
def test_any_answer_is_a_sound_action_or_is_refused(answer):
    with contextlib.suppress(action.InvalidAction):
        weights = action.parse_action(answer).weights
        assert min(weights) >= 0
        assert sum(weights) == pytest.approx(1)


def test_reasoning_needs_both_tags_and_some_words():
    answers = ["<reasoning>x</reasoning>", "<reasoning> </reasoning>", "<reasoning>x", "x"]
    assert [action.has_reasoning(answer) for answer in answers] == [True, False, False, False]
