"""Questions from files, and how their answers are checked."""

import json

import pytest

from helpers import read_json, run_cli, sets
from playtune.errors import BadInput
from playtune.games.conformance import check_conformance
from playtune.games.fuzzing import fuzz
from playtune.games.loading import load_game, load_guarded_game

ROWS = [(f"How many in {n} boxes of 1,250?", str(1250 * n)) for n in range(1, 11)]
CSV = "question,answer\n" + "".join(f'"{q}",{a}\n' for q, a in ROWS)
JSONL = "".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in ROWS)


def game_of(tmp_path, content, name="data.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_game("questions", {"data": str(tmp_path / name), **options})


def asked(game, split):
    return {game.match(split, seed).item.question for seed in range(20)}


def scores(game):
    """The right answer's, by split and question."""
    matches = [
        (split, game.match(split, seed))
        for split in ("train", "validation", "final")
        for seed in range(9)
    ]
    return [
        (split, m.item.question, m.step({0: dict(ROWS)[m.item.question]}).outcomes[0].score)
        for split, m in matches
    ]


def outcome(tmp_path, reference, answer, **options):
    rows = [{"question": str(n), "answer": reference} for n in range(5)]
    return (
        game_of(tmp_path, json.dumps(rows), **options)
        .match("train", 0)
        .step({0: answer})
        .outcomes[0]
    )


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "3 + 15\n#### 18",
            ["$18", "18.00", "#### 18\nSo 3.", "It is 18.", "20-18", r"\boxed{18}, 2"],
            ["-18", "180", "18.5", "#### 17 or 18", "18 or 19", ""],
        ),
        (
            "1,000",
            ["1000", "$1,000.00", "1e3", r"\boxed{1{,}000}"],
            ["1", "1,0000", "1.000", "9" * 5000],
        ),
        (
            "-0.5",
            ["-1/2", "\u2212.5", "-$0.50", "$-0.5", r"-\frac{1}{2}"],
            ["0.5", "1-0.5", "-1/0"],
        ),
    ],
)
def test_numbers_are_compared_by_value(tmp_path, reference, right, wrong):
    found = {each: outcome(tmp_path, reference, each).score for each in (*right, *wrong)}
    assert found == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("check", "reference", "right", "wrong"),
    [
        ("text", "Paris", "Well.\n#### PARIS.", "Paris or Rome"),
        ("expression", r"\frac{\sqrt{2}}{2}", r"\boxed{\frac{1}{\sqrt{2}}}", r"\boxed{\sqrt{2}}"),
    ],
)
def test_texts_and_expressions(tmp_path, check, reference, right, wrong):
    assert [outcome(tmp_path, reference, each, check=check).score for each in (right, wrong)] == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        json.dumps([{"Problem": q, "answer": float(a), "id": 1} for q, a in ROWS[::-1]], indent=2),
        CSV.replace(",answer", "\tAnswer").replace('",', '"\t').encode("utf-16"),
        "sep=;\nMy quiz;\n;\nQuestion; Answer;\n" + "".join(f"{q};{a};\n;;\n" for q, a in ROWS),
        "question,answer\n" + "".join(f'"{q}","${int(a):,}.00"\n' for q, a in ROWS),
    ],
)
def test_files_as_people_save_them_give_the_same_game(tmp_path, content):
    expected = scores(game_of(tmp_path, CSV))
    assert scores(game_of(tmp_path, content, "other.csv")) == expected
    assert {score for _, _, score in expected} == {1}


def test_parquet_and_a_dataset_give_the_same_game(tmp_path, monkeypatch):
    import datasets

    rows = datasets.Dataset.from_list([{"question": q, "answer": int(a)} for q, a in ROWS])
    rows.to_parquet(tmp_path / "train.parquet")
    hub = {("owner/quiz", "main"): datasets.DatasetDict(train=rows)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    expected = scores(game_of(tmp_path, CSV))
    for data in (str(tmp_path), "owner/quiz:main"):
        assert scores(load_game("questions", {"data": data})) == expected


def test_a_decimal_comma_is_never_guessed(tmp_path):
    table = "question;answer\n" + "".join(f"{n};1,250\n" for n in range(5))
    with pytest.raises(BadInput, match="line 2: '1,250' is ambiguous"):
        game_of(tmp_path, table)
    for decimal, right in ((",", "1.25"), (".", "1250")):
        match = game_of(tmp_path, table, decimal=decimal).match("train", 0)
        assert match.step({0: right}).outcomes[0].score == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "Why?,\n", "line 12: its answer is ''"),
        *(
            (CSV + f"Why?,{each}\n", "line 12: .* not one plain")
            for each in ("#DIV/0!", "42-", "(42)", "3 million", "12k")
        ),
        (CSV + "Why?,1,000\n", "line 12 has too many cells"),
        (CSV + 'Why?,"1,5"\n', "line 12: the answer '1,5' is not one plain number"),
        (CSV.encode() + "Caf\u00e9?,1".encode("cp1252"), "line 12: this is not UTF-8"),
        (JSONL + '{"question": "Why?"', "line 11 is not JSON"),
        ("a,b\n1,2", "no header with a question"),
        ("question,answer\n1,2", "too few"),
    ],
)
def test_a_bad_row_is_named(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        game_of(tmp_path, content)


def test_a_test_question_is_never_trained_on(tmp_path):
    (tmp_path / "test.csv").write_text(f'question,answer\n" {ROWS[0][0].upper()}",1250\nNew?,1\n')
    game = game_of(tmp_path, CSV + CSV, test_data=str(tmp_path / "test.csv"))
    train, validation, final = (asked(game, each) for each in ("train", "validation", "final"))
    assert (
        train | validation == {q for q, _ in ROWS[1:]}
        and not train & validation
        and len(final) == 2
    )
    assert game.remarks()[:2] == [
        "Questions: 7 train, 2 validation, 2 final.",
        "10 repeated questions count once.",
    ]
    assert "1 test questions are in the training data too" in game.remarks()[2]


def test_generated_sums_are_right_and_no_answer_breaks_the_game():
    game = load_guarded_game("questions", {}, timeout=0)
    for seed in range(50):
        _, question, answer = game.demonstration(seed)
        first, sign, second = question["content"].rstrip("?").split()[2:]
        assert answer["content"] == f"#### {int(first) + int(sign + second)}"
    assert list(check_conformance(game))
    assert 0 < sum(each.score for each in fuzz(game, [], seed=0, count=1000)) < 500


def test_the_recipe_trains_on_a_file_and_refuses_to_resume_with_another(tmp_path, capsys):
    (data := tmp_path / "my quiz.csv").write_text(CSV)
    options = ["--profile", "smoke", "--data", data, "--out", tmp_path / "run"]
    assert run_cli("gsm8k", *options, *sets("sft.steps=60", "export=false")) == 0
    assert "Questions: 6 train, 2 validation, 2 final." in capsys.readouterr().out
    assert read_json(tmp_path / "run/summary.json")["final"]["units"] == 2
    data.write_text(CSV + "Why?,1\n")
    assert run_cli("gsm8k", *options, "--resume") == 2
    assert "my quiz.csv has changed" in capsys.readouterr().err
