"""Test that the manual's examples run, and that its reference tables agree with the code."""

import json
import re

import pytest

import playtune
from helpers import ROOT, read_lines
from playtune.config import trl_names
from playtune.config.resolve import parse_assignment
from playtune.config.settings import GRPO, SFT, STAGE_TYPES, Checks, Distill, Settings
from playtune.data.batches import trace_samples
from playtune.data.traces import open_traces, read_traces
from playtune.games.loading import load_game
from playtune.games.loop import ScriptedPlayer, play
from playtune.games.rewards import load_rewards
from playtune.toolkit import pass_tests

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# These fields identify a run or a stage, and `--set` cannot change them.
INTERNAL_FIELDS = {"recipe", "profile", "stages", "game_file", "given", "kind", "name"}


def page(name):
    return PAGES[ROOT / "docs" / name]


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), flags=re.S | re.M)


def setting_rows(heading):
    """Return the key, default and meaning of each row under this heading of configuration.md."""
    section = page("configuration.md").split(f"# {heading}\n")[1]
    section = re.split(r"(?m)^#{2,3} ", section)[0]
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [(key.strip("`"), default, meaning) for key, default, meaning in rows]


def assert_row_describes(field, key, default, meaning):
    """Require a plain default in backticks, as `--set` takes it, and any other default in words."""
    assert default and meaning, key
    literal = re.fullmatch("`([^`]+)`", default)
    expected = field.default
    if isinstance(expected, list):
        expected = ",".join(expected) or None
    if isinstance(expected, str | int | float):
        assert literal, key
        _, documented = parse_assignment(f"{key}={literal[1]}")
        assert documented == expected, key
        assert isinstance(documented, bool) == isinstance(expected, bool), key
    else:
        assert not literal, key


def test_the_example_answer_and_rewards_work(tmp_path):
    answer = blocks("portfolio.md", "")[0]
    episodes = play(load_game("portfolio", {}), "train", [0], [ScriptedPlayer(lambda _: answer)], 0)
    assert episodes[0].valid
    (tmp_path / "mine.py").write_text("\n".join(blocks("rewards.md", "python")))
    rewards = load_rewards([f"{tmp_path}/mine.py", f"{tmp_path}/mine.py::brevity"])
    assert [reward(episodes)[0] for reward in rewards] == pytest.approx([-0.2, -len(answer) / 1000])
    assert all(f"`{fact}`" in page("rewards.md") for fact in episodes[0].facts)


def test_the_examples_of_programs_work():
    rows = list(map(json.loads, blocks("programs.md", "json")[0].splitlines()))
    programs = ["add = lambda a, b: a + b", "print(sum(map(int, input().split())))"]
    assert pass_tests(programs * 2, rows + rows[::-1], 5, 512) == [True, True, False, False]
    exec("\n".join(blocks("programs.md", "python")), names := {})
    answers = [f"```python\nprint({text})\n```" for text in ("2, 3, 5, 7", "2")]
    assert names["prints_the_primes"](answers) == [1, 0]


def test_the_example_traces_are_the_same_trace(tmp_path, chat):
    (tmp_path / "traces.jsonl").write_text(blocks("data.md", "json")[0])
    first, *others = (
        trace_samples(trace, chat, 99)
        for trace in read_traces(open_traces(tmp_path / "traces.jsonl"))
    )
    assert others == [first] * 4


@pytest.mark.parametrize(
    ("model", "headings"),
    [
        (Settings, ["Settings of the whole run"]),
        (SFT, ["Settings of every stage", "Settings of an SFT stage"]),
        (GRPO, ["Settings of every stage", "Settings of a GRPO stage"]),
        (Distill, ["Settings of every stage", "Settings of a distillation stage"]),
    ],
)
def test_the_tables_of_settings_agree_with_the_code(model, headings):
    rows = [row for heading in headings for row in setting_rows(heading)]
    names = [key.removesuffix(".NAME") for key, _, _ in rows]
    assert sorted(names) == sorted(model.model_fields.keys() - INTERNAL_FIELDS)
    for name, row in zip(names, rows, strict=True):
        assert_row_describes(model.model_fields[name], *row)


def test_the_table_of_common_settings_agrees_with_the_code():
    rows = setting_rows("The settings that most people need")
    assert rows
    for key, default, meaning in rows:
        kind, _, name = key.rpartition(".")
        model = STAGE_TYPES[kind] if kind else Settings
        assert_row_describes(model.model_fields[name], key, default, meaning)


def test_every_public_name_is_documented():
    assert [name for name in playtune.__all__ if f"`{name}`" not in page("configuration.md")] == []


def test_every_setting_of_distillation_is_explained_with_its_loss():
    names = Distill.model_fields.keys() - SFT.model_fields.keys()
    assert [name for name in names if f"`{name}`" not in page("algorithms.md")] == []


def test_everything_that_a_run_stores_is_documented(smoke_run):
    summary = json.loads((smoke_run / "summary.json").read_text())
    scalars = read_lines(smoke_run / "metrics.jsonl")[-1]["scalars"]
    names = {re.sub("^rewards/[a-z]+", "rewards/<name>", name) for name in scalars}
    names -= {f"validation/{name}" for name in summary["final"]["metrics"]}
    names |= summary.keys() - {"format"} | {f"final.{key}" for key in summary["final"]}
    assert [name for name in names if f"`{name}" not in page("runs.md")] == []


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            file = (path.parent / target).resolve()
            assert file.exists()
            linked = PAGES.get(file, text)
            anchors = re.findall("(?m)^#+-(.*)", linked.lower().replace(" ", "-"))
            assert not heading or anchors.count(heading) == 1, heading


def test_every_check_is_documented():
    assert [
        name for name in Checks.model_fields if f"`{name}`" not in page("troubleshooting.md")
    ] == []


def test_the_table_from_trl_agrees_with_the_error_messages():
    ours = trl_names.OF_THE_RUN | trl_names.OF_STAGES["sft"] | trl_names.OF_STAGES["grpo"]
    table = page("concepts.md").partition("## From TRL")[2]
    lines = re.findall(r"(?m)^\| (`.*) \| (.*) \|$", table)
    pairs = [(name, here) for theirs, here in lines for name in re.findall(r"`(\w+)`", theirs)]
    assert len(pairs) > 40
    for name, here in pairs:
        assert name in trl_names.WITHOUT_A_SETTING or f"{ours[name]}`" in here, name
