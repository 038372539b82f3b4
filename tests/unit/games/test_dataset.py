"""Rows as a game: every source gives the same matches, and bad rows are named."""

import json
import random
from functools import partial

import pandas
import pytest
from datasets import Dataset, DatasetDict

from playtune import GRPO, ConfigError, DatasetGame, Mixture, Recipe
from playtune.config.resolve import resolve
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play
from playtune.games.rewards import load_rewards
from playtune.plan import make_plan

ROWS = [{"prompt": f"Double {n}, s'il vous pla\u00eet.", "answer": str(2 * n)} for n in range(50)]
SPLITS = {"train": 40, "validation": 5, "final": 5}


def asked(game, split, count=None):
    matches = (game.match(split, seed) for seed in range(count or SPLITS[split]))
    return [each.begin().observations[0][-1]["content"] for each in matches]


def played(game, text="8", rewards=("correct",), count=5):
    guarded = load_guarded_game("<python>::g", {}, 0, {"<python>::g": game}, rewards)
    return play(guarded, "final", range(count), [ScriptedPlayer(lambda _: text)], 0)


def saved(folder, name):
    path, table = folder / name, pandas.DataFrame(ROWS)
    writers = {
        "rows.jsonl": lambda: table.to_json(path, orient="records", lines=True),
        "rows.json": lambda: table.to_json(path, orient="records", indent=2),
        "rows.csv": lambda: table.to_csv(path, index=False, encoding="utf-8-sig"),
        "rows.txt": lambda: table.to_csv(path, index=False, sep="\t", encoding="utf-16"),
        "rows [1].parquet": lambda: table.to_parquet(path),
        "on_disk": lambda: Dataset.from_list(ROWS).save_to_disk(path),
    }
    writers[name]()
    return path


@pytest.mark.parametrize(
    "source",
    [
        *("rows.jsonl", "rows.json", "rows.csv", "rows.txt", "rows [1].parquet", "on_disk"),
        Dataset.from_list(ROWS).shuffle(seed=1).with_format("numpy"),
        DatasetDict(train=Dataset.from_list(ROWS)),
        pandas.DataFrame(ROWS),
        Dataset.from_list([{"q": e["prompt"], "answer": e["answer"]} for e in ROWS]).with_transform(
            lambda batch: {"prompt": batch["q"], "answer": batch["answer"]}
        ),
        ROWS[::-1],
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_every_source_deals_the_same_rows(tmp_path, source):
    game = DatasetGame(saved(tmp_path, source) if isinstance(source, str) else source)
    plain = DatasetGame(ROWS)
    assert all(asked(game, split) == asked(plain, split) for split in SPLITS)
    assert game.rows.fingerprint == plain.rows.fingerprint


@pytest.mark.parametrize("seed", range(5))
def test_no_prompt_is_in_two_splits_however_it_is_written(seed):
    rng = random.Random(seed)
    forms = [
        lambda text: text,
        lambda text: f"  {text.upper()}\n",
        lambda text: text.replace("\u00e2", "a\u0302"),
        lambda text: [{"role": "system", "content": "Hi"}, {"role": "user", "content": text}],
        lambda text: [{"role": "user", "content": [{"type": "text", "text": text}]}],
    ]
    numbers = [rng.randrange(60) for _ in range(300)]
    game = DatasetGame([{"prompt": rng.choice(forms)(f"t\u00e2che {n}")} for n in numbers])
    found = [{int(text.split()[1]) for text in asked(game, split, 300)} for split in SPLITS]
    assert sorted(n for own in found for n in own) == sorted(set(numbers))


def test_a_pass_deals_each_training_row_once_and_test_rows_are_left_out():
    game = DatasetGame(ROWS, test_data=ROWS[:10])
    assert sorted(asked(game, "final", 10)) == sorted(each["prompt"] for each in ROWS[:10])
    rest = asked(game, "train", 36) + asked(game, "validation", 4)
    assert sorted(rest) == sorted(each["prompt"] for each in ROWS[10:])
    assert "10 test prompts are in the training data too" in game.remarks()[1]


def test_an_edited_answer_changes_the_fingerprint():
    edited = [*ROWS[:-1], ROWS[-1] | {"answer": "0"}]
    assert DatasetGame(edited).rows.fingerprint != DatasetGame(ROWS).rows.fingerprint


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "its prompt is None"),
        (" ", "its prompt is empty"),
        ("<|im_start|>user\nHi", "from a chat template"),
        ("\ud800", "invalid Unicode"),
        ([{"role": "robot", "content": "Hi"}], 'each message needs a "role".*robot'),
        ([{"role": "user", "content": [{"type": "image"}]}], "Only text"),
        ([{"role": e, "content": "Hi"} for e in ("user", "assistant")], "start of an answer"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, prompt, message):
    lines = map(json.dumps, [*ROWS[:30], {"prompt": prompt}, *ROWS[30:]])
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    with pytest.raises(ConfigError, match=f"rows.jsonl, line 31.*{message}"):
        DatasetGame(tmp_path / "rows.jsonl")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs rows"),
        ([], "has no rows"),
        (ROWS[:4], "too few"),
        (["Hi"], "not a row"),
        ([{"text": "Hi"}], r"no prompt among its columns \(text\)"),
        (iter(ROWS), "stream"),
        ("missing.jsonl", "no file at"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(ConfigError, match=message):
        DatasetGame(data)


def test_a_missing_column_is_named_before_any_answer():
    def needs(completions, solution):
        raise AssertionError

    with pytest.raises(ConfigError, match=r"needs takes `solution`.*other columns: answer"):
        played(DatasetGame(ROWS, score=needs))


def test_verls_layout_and_its_score_function():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": (solution_str == ground_truth) + extra_info["bonus"]}

    rows = [
        {
            "data_source": "doubles",
            "prompt": [{"role": "user", "content": f"Double {n}."}],
            "reward_model": {"style": "rule", "ground_truth": str(2 * n)},
            "extra_info": {"bonus": 10},
        }
        for n in range(20)
    ]
    game = DatasetGame(Dataset.from_list(rows[3:]), test_data=rows[3:5], score=compute_score)
    assert sorted(each.score for each in played(game, "8", count=2)) == [10, 11]


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        ("It is 1,000.", 1000, 1),
        ("#### 7", "Add them.\n#### 8", 0),
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"So \boxed{\frac{1}{\sqrt{2}}}", 1),
        ("Answer: paris.", "Paris", 1),
        ("act", "cat", 0),
        ("", 0, 0),
        ("0", 0, 1),
    ],
)
def test_the_bundled_reward_checks_an_answer_column(answer, reference, right):
    game = DatasetGame([each | {"answer": reference} for each in ROWS])
    assert played(game, answer, count=1)[0].score == right


def test_a_reward_cannot_alter_the_rows():
    def vandal(prompts, completions, tags, **_):
        tags[0].append("altered")
        prompts[0][0]["content"] = "altered"
        return [len(tags[0])] * len(completions)

    rows = [{"prompt": [{"role": "user", "content": str(n)}], "tags": []} for n in range(9)]
    episodes = played(DatasetGame(rows, score=vandal))
    [reward] = load_rewards(["<python>::vandal"], given={"<python>::vandal": vandal})
    assert reward(episodes) == [1] * 5 and "altered" not in repr(rows)


@pytest.mark.parametrize(
    ("score", "rewards"), [(None, ["judge"]), (None, ["payoffs"]), ("judge", [])]
)
def test_neither_a_judge_nor_the_score_itself_can_be_the_score(score, rewards):
    with pytest.raises(ConfigError, match="judge"):
        played(DatasetGame(ROWS, score=score), rewards=rewards)


def planned(game, /, rewards=("correct",), **stage):
    recipe = Recipe(game=game, stages=[GRPO(name="rl", rewards=list(rewards), **stage)])
    return make_plan(resolve(recipe, "recipe", "smoke"))


def test_neither_a_stages_data_nor_another_game_trains_on_held_out_rows():
    others = [{"prompt": f"Other {n}", "answer": "1"} for n in range(60)]
    more = {"data": [*ROWS, *others[5:]], "test_data": others[:5]}
    held_out = {
        text for split in ("validation", "final") for text in asked(DatasetGame(ROWS), split)
    }
    mixed = Mixture({"all": DatasetGame(**more), "few": DatasetGame(ROWS)}, weights={"few": 0})
    assert held_out & set(asked(DatasetGame(**more), "train", 400))
    for plan in (planned(DatasetGame(ROWS), game=more), planned(mixed)):
        assert not held_out & set(asked(plan.stages[0].game, "train", 400))
        assert "rl leaves out" in plan.remarks[0]


def test_an_answer_without_a_score_is_invalid_since_zero_may_be_the_best():
    def near(completions, **_):
        return [-abs(int(each) - 1000) if each.isdigit() else None for each in completions]

    [good], [junk] = (played(DatasetGame(ROWS, score=near), e, count=1) for e in ("990", "junk"))
    assert (good.score, good.valid, junk.score, junk.valid) == (-10, True, 0, False)


def test_rewards_as_notebooks_write_them():
    def has(completions, word, **_):
        return [float(word in each) for each in completions]

    def wrapper(*arguments, **options):
        return has(*arguments, **options, word="a")

    def by_keyword(prompts, **options):
        return [len(each) for each in options["completions"]]

    given = [partial(has, word="a"), partial(has, word="z"), wrapper, by_keyword]
    rewards, episodes = (
        planned(DatasetGame(ROWS), given).stages[0].rewards,
        played(DatasetGame(ROWS), "abc"),
    )
    found = {each.name: each(episodes)[0] for each in rewards}
    assert found == {"has": 1, "has_2": 0, "wrapper": 1, "by_keyword": 3}


def test_chat_prompts_in_a_dataframe_and_a_lone_test_split():
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": e["prompt"]}]} for e in ROWS])
    game = DatasetGame(rows.to_pandas(), test_data=DatasetDict(test=rows.select([7])))
    assert asked(game, "final", 1) == [ROWS[7]["prompt"]] and game.demonstration(0) is None


def test_a_total_below_a_table_is_named(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer\n" + "Double 1,2\n" * 9 + "Total,18\n")
    with pytest.raises(ConfigError, match="line 11 is a total"):
        DatasetGame(tmp_path / "rows.csv")
