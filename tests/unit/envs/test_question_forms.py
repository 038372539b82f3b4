"""Questions in the forms that public datasets have: all that a row means reaches the prompt."""

import json

import pytest

from playtune.games.loading import load_game
from playtune.utils.errors import ConfigError

SPLITS = ("train", "validation", "final")
TREES = ["oak", "elm", "ash"]


@pytest.fixture
def game_of(tmp_path):
    def load(rows, **options):
        text = rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
        (tmp_path / "data.txt").write_text(text)
        return load_game("questions", {"data": str(tmp_path / "data.txt"), **options})

    return load


def matches(game):
    dealt = (game.match(split, seed) for split in SPLITS for seed in range(20))
    return {match.messages[-1]["content"]: match for match in dealt}


def score(match, answer):
    return match.step({0: f"#### {answer}"}).outcomes[0].score


def test_an_instruction_is_joined_to_its_input(game_of):
    tasks = {"Double it.": lambda n: 2 * n, "Square it.": lambda n: n * n}
    rows = [
        {"instruction": task, "input": str(n), "output": str(work(n))}
        for n in range(3, 9)
        for task, work in tasks.items()
    ]
    found = matches(game_of([*rows, {"instruction": "Half of 4?", "input": "", "output": "2"}]))
    assert len(found) == 13
    assert score(found["Square it.\n\n3"], 9) == score(found["Half of 4?"], 2) == 1


def test_a_context_and_a_system_column_reach_the_prompt(game_of):
    rows = [
        {"system": "Be brief.", "context": f"Ann has {n}.", "question": "How many?", "answer": n}
        for n in range(6)
    ]
    assert matches(game_of(rows, instruction="Mark it."))["Ann has 4.\n\nHow many?"].messages[
        0
    ] == {
        "role": "system",
        "content": "Be brief.\n\nMark it.",
    }


LETTERS = "Answer with the letter of one of these:\nA. oak\nB. elm\nC. ash"


@pytest.mark.parametrize(
    ("choices", "answers", "shown"),
    [
        ({"choices": TREES}, [0, 1, 2], "Answer with the number of one of these:\n0. oak\n1. elm"),
        ({"options": TREES}, [1, 2, 3], "Answer with the number of one of these:\n1. oak\n2. elm"),
        ({"choices": TREES}, TREES, "Answer with one of these:\n- oak\n- elm\n- ash"),
        ({"choices": TREES}, "ABC", LETTERS),
        ({"choices": str(TREES)}, "abc", LETTERS),
        ({"choices": "['oak' 'elm'\n 'ash']"}, "ABC", LETTERS),
        ({"options": ["A)oak", "B)elm", "C)ash"]}, "ABC", LETTERS),
        ({"options": "a ) oak , b ) elm , c ) ash"}, "abc", "a ) oak , b ) elm , c ) ash"),
        ({"option1": "oak", "option2": "elm", "option3": "ash", "option4": ""}, "ABC", LETTERS),
        ({"choices": {"text": TREES, "label": list("ABC")}}, "ABC", LETTERS),
        (
            {"choices": [{"text": t, "label": k} for k, t in zip("ABC", TREES, strict=True)]},
            "ABC",
            LETTERS,
        ),
        ({"options": dict(zip("ABC", TREES, strict=True))}, "ABC", LETTERS),
        (dict(zip("ABC", TREES, strict=True)), "ABC", LETTERS),
        (dict(zip(["Option A", "Option B", "Option C"], TREES, strict=True)), "ABC", LETTERS),
    ],
)
def test_choices_are_labelled_as_the_answers_name_them(game_of, choices, answers, shown):
    rows = [{"question": f"Tree {n}?", **choices, "answer": answers[n % 3]} for n in range(6)]
    game = game_of(rows, check="text")
    [(prompt, match)] = [each for each in matches(game).items() if each[0].startswith("Tree 1?")]
    assert prompt.startswith(f"Tree 1?\n\n{shown}")
    assert [score(match, each) for each in answers] == [0, 1, 0]
    assert len(game.remarks()) == 1


def test_one_stem_with_other_choices_is_another_question(game_of):
    rows = [{"question": "Which is even?", "choices": [2 * n, 1], "answer": "A"} for n in range(7)]
    assert len(matches(game_of(rows, check="text"))) == 7


@pytest.mark.parametrize(
    ("choices", "answers", "message"),
    [
        (TREES, [1, 2], "may name their choices by a number from 0 or by a number from 1"),
        (["1", "0"], [0, 1], "may name their choices by text or by a number from 0"),
        (TREES, ["A", "B", "A", "D"], "line 4: the answer 'D' is none of its choices"),
        (["oak"], ["A"], "line 1: its choices are .* List at least two texts"),
    ],
)
def test_choices_that_are_unclear_are_refused(game_of, choices, answers, message):
    rows = [{"question": f"{n}?", "choices": choices, "answer": e} for n, e in enumerate(answers)]
    with pytest.raises(ConfigError, match=message):
        game_of(rows, check="text")


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"a": 1, "b": 2, "c": 3}, {}),
        ({"options": {"temperature": 0.2}}, {}),
        ({"context": ["One.", "Two."]}, {}),
        ({"choices": TREES}, {"choices_column": "none"}),
    ],
)
def test_what_is_no_part_of_the_prompt_is_listed(game_of, columns, options):
    game = game_of([{"question": f"{n}?", **columns, "answer": 6} for n in range(6)], **options)
    assert "4?" in matches(game)
    assert game.remarks()[1].endswith(f"do not: {', '.join(columns)}.")


def test_a_tables_cells_may_be_missing_or_hold_a_chat(game_of):
    rows = [f"Total,NA,Is it {n}?,yes,no,,B" for n in range(5)]
    chat = "x,,\"[{'role': 'user', 'content': 'Say B.'}]\",,,,B"
    found = matches(
        game_of("\n".join(["kind,context,question,A,B,C,answer", chat, *rows]), check="text")
    )
    assert {"Say B.", "Is it 3?\n\nAnswer with the letter of one of these:\nA. yes\nB. no"} < {
        *found
    }


def test_chat_prompts_and_verls_layout(game_of):
    def prompt(n):
        said = [f"Think of {n}.", "Yes.", "Double it."]
        roles = ("user", "assistant", "user")
        return [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]

    rows = [{"prompt": prompt(n), "reward_model": {"ground_truth": 2 * n}} for n in range(8)]
    game = game_of(rows, instruction="")
    assert game.remarks() == ["Questions: 4 train, 2 validation, 2 final."]
    match = game.match("final", 0)
    [n] = [n for n in range(8) if match.messages == prompt(n)]
    assert (score(match, 2 * n), score(match, 2 * n + 1)) == (1, 0)


def test_unused_columns_and_disputed_answers_are_named_once(game_of):
    rows = [{"question": f"{n}?", "answer": n, "hint": "None.", "notes": ""} for n in range(6)]
    remarks = game_of([*rows, rows[0], rows[1] | {"answer": 7, "level": 2}]).remarks()
    assert remarks[1] == "2 repeated questions count once."
    assert remarks[2].startswith("1 of them come with another answer") and "line 8" in remarks[2]
    assert remarks[3:] == ["Rewards get these columns, and prompts do not: hint, level."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"question": "Name it.", "answer": NaN}', "line 1: its answer is nan"),
        ('{"question": Infinity, "answer": 1}', "line 1: its question is inf"),
        ('{"question": "", "context": "Ann.", "answer": 1}', "line 1: its question is ''"),
        ("question,answer\nSodium?,Na\nTin?,#N/A\n", "line 3: its answer is #N/A"),
        ("question,answer\nOne?,1\nTwo?,2\nTotal,3\n", "line 4 is a total"),
        ('question,answer\nOne?,1\n"Half of 10?,5\nA 12" rod?,24\n', "line 3: .* unclosed quote"),
        ("question,answer\n" + "x" * 200_000 + ",1\n", "line 2: field larger"),
        (json.dumps({"question": "x" * 4_000_001, "answer": 1}), "line 1 is over 4,000,000"),
    ],
    ids=lambda each: each[:20],
)
def test_a_broken_row_is_named_by_its_line(game_of, text, message):
    with pytest.raises(ConfigError, match=message):
        game_of(text, check="text")
