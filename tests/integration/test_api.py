"""Training from Python. The command line, with the same code in files, is the reference."""

import asyncio
import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import playtune
from helpers import ROOT, episode, on_call, read_json, read_lines, run_cli, sets, terminate
from playtune import GRPO, SFT, ConfigError, Recipe, TrainingStopped
from playtune.config.resolve import resolve
from playtune.games.bytecode import fingerprint
from playtune.plan import make_plan
from playtune.storage.directory import RunDirectory
from toy_games import Colours

SHORT = {"sft.steps": 40, "rl.steps": 6, "rl.group_size": 8, "export": False}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def score(episode):
    return episode.score


def train(*rewards, game=None, out="run", **more):
    stages = [SFT(), GRPO(name="rl", rewards=list(rewards))]
    recipe = Recipe(game=game or Colours(shades=2), stages=stages)
    return playtune.train(recipe, profile="smoke", out=out, settings=SHORT, **more)


def adapter(run):
    return Path(run, "adapters/rl/adapter_model.safetensors").read_bytes()


def plan_of(*stages, game="symbols", flags=()):
    stages = [GRPO(name=f"s{index}", rewards=own) for index, own in enumerate(stages)]
    return make_plan(resolve(Recipe(game=game, stages=stages), "mine", "smoke", flags))


def test_objects_train_as_files_do_and_resume_only_unchanged(toy, capsys):
    assert toy("--out", "files", *sets("rl.steps=6", "game.shades=2", "export=false")) == 0
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        on_call(patch, RunDirectory, "add_metrics", 43, terminate)
        train(score)
    assert playtune.load_run("run").summary["status"] == "stopped"

    def other(episode):
        return -episode.score

    other.__name__ = "score"
    with pytest.raises(ConfigError, match="score has changed"):
        train(other, resume=True)
    with pytest.raises(ConfigError, match="Colours has changed"):
        train(score, game=Colours(shades=3), resume=True)
    result = train(score, resume=True)
    assert adapter(result.path) == adapter("files")
    assert result.verdict == read_json(Path("files/summary.json"))["verdict"]
    assert run_cli("eval", "run") == 2
    assert "Colours was given to this run as a Python object" in capsys.readouterr().err


def test_a_result_gives_what_the_run_stored(smoke_run):
    result = playtune.load_run(smoke_run)
    lines, table = read_lines(smoke_run / "metrics.jsonl"), result.metrics()
    assert table.index.tolist() == [each["step"] for each in lines]
    assert table["grad_norm"].tolist() == [each["scalars"]["grad_norm"] for each in lines]
    assert set(table.dropna(subset="rewards/carbon/mean")["stage"]) == {"phase3"}
    games = result.episodes()
    assert games["score"].mean() == pytest.approx(result.summary["final"]["score"]["mean"])
    with pytest.raises(ConfigError, match="Did you mean final_start"):
        result.episodes("final_strat")
    model, tokenizer = result.load()
    for [turn], text in zip(games["turns"][:4], games["text"], strict=False):
        prompt = tokenizer.apply_chat_template(
            turn["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=turn["answer_tokens"])
        assert tokenizer.decode(ids[0, turn["prompt_tokens"] :], skip_special_tokens=True) == text


def test_errors_are_exceptions():
    def broken(episode):
        return 1 / 0

    line = broken.__code__.co_firstlineno + 1
    with pytest.raises(TrainingStopped, match=rf"test_api\.py, line {line}: ZeroDivisionError"):
        train(broken)
    for attempt, message in [
        (lambda: playtune.train("v2_phase_al"), "Did you mean v2_phase_all"),
        (lambda: playtune.train("v2_phase_all", profile="a10"), "Did you mean a100"),
        (lambda: playtune.load_run("nowhere"), "no config.json"),
        (lambda: train(score, 0.5), "0.5 is not a reward"),
        (lambda: train(lambda: 1), "needs a function"),
        (lambda: train(score, game=Colours), "an instance"),
    ]:
        with pytest.raises(ConfigError, match=message):
            attempt()


def test_a_process_that_has_used_the_gpu_says_why_it_cannot_again(monkeypatch, smoke_run):
    for module in ("unsloth", "playtune.models.backends.gpu"):
        monkeypatch.setitem(sys.modules, module, sys)
    for attempt in (partial(train, score), playtune.load_run(smoke_run).load):
        with pytest.raises(ConfigError, match="Restart Python"):
            attempt()


def test_each_kind_of_reward_keeps_its_name_weight_and_identity():
    def times(factor):
        def scaled(episode):
            return factor

        return scaled

    async def reward(completions):
        return await asyncio.sleep(0, [1])

    class Judge:
        def __call__(self, episode):
            return 1

    first = [times(2), (reward, 0.5), Judge(), partial(score), lambda e: 0, ("format", 2)]
    one, two = plan_of(first, [times(3)]).stages
    weights = {"scaled": 1, "reward": 0.5, "Judge": 1, "score": 1, "lambda": 1, "format": 2}
    assert {each.name: each.weight for each in one.rewards} == weights
    assert [each.rewards[0].function(None) for each in (one, two)] == [2, 3]
    edited = plan_of([score, "format"], flags=[("grpo.rewards", ["-format", (reward, 3)])])
    assert [each.function for each in edited.stages[0].rewards] == [score, reward]


def test_a_setting_changes_one_option_of_a_given_game():
    plan = plan_of([score], game=Colours(shades=2), flags=[("game.right_every", 5)])
    assert plan.game.single.game == Colours(shades=2, right_every=5)

    class Filled(Colours):
        _questions: list = []  # noqa: RUF012

    (game := Filled())._questions.append("sky")
    assert plan_of([score], game=game).game.single.game is game
    with pytest.raises(ConfigError, match="has state besides its options"):
        plan_of([score], game=game, flags=[("game.shades", 5)])


def test_trls_own_rewards_are_called_and_fingerprinted():
    from trl.rewards import get_soft_overlong_punishment

    own = get_soft_overlong_punishment(10, 4)
    [reward] = plan_of([own]).stages[0].rewards
    answers = [(1,) * length for length in (3, 8, 11)]
    assert reward([episode(answer_ids=each) for each in answers]) == own(answers) == [0, -0.5, -1]
    assert fingerprint(own) == fingerprint(get_soft_overlong_punishment(10, 4))
    assert fingerprint(own) != fingerprint(get_soft_overlong_punishment(20, 4))


CELL = """
import dataclasses, enum, functools, re, tenacious
LIMIT, CALLS, LOG, DIGITS = 80, 0, [], re.compile("[0-9]")
class Mode(enum.Enum): SOFT, HARD = "s", "h"
class Options(dict): __getattr__ = dict.__getitem__
class Config: power, mode = 2, Mode.SOFT
OPTIONS = Options()
def count():
    global CALLS
    CALLS += 1
@functools.cache
def excess(text):
    return excess(text[1:]) + 1 if len(text) > LIMIT else 0
@dataclasses.dataclass(slots=True)
class Judge:
    scale: int
    calls: int = 0
    def __call__(self, episode):
        self.calls += 1
        return self.scale * excess(episode) ** Config.power
class Lazy:
    @functools.cached_property
    def bonus(self): return 7
judge, lazy = Judge(3), Lazy()
def make(weight, has_more=False):
    if has_more: more = len
    @tenacious.retried(5)
    def reward(episode, floor=-1):
        count()
        LOG.append((episode, CALLS, OPTIONS, has_more and more(episode), DIGITS.findall(episode)))
        return max(floor, weight * judge(episode)) + (episode in {"a", "b", "c"}) + lazy.bonus
    return reward
reward = functools.partial(make(0.5), floor=-2)
"""
DECORATOR = "def retried(n): return lambda f: lambda *a, **k: [f(*a, **k) for _ in range(n)][0]"


@pytest.fixture
def library(tmp_path, monkeypatch):
    """With a decorator that hides what it wraps."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "tenacious.py").write_text(DECORATOR)
    monkeypatch.syspath_prepend(folder)
    return folder


def defined(source):
    exec(source, scope := {"__name__": "__main__"})
    return scope["reward"]


@pytest.mark.parametrize(
    "edit",
    [
        *("80>81", "[0-9]>[1-9]", "+ 1 if>+ 2 if", "Judge(3)>Judge(4)", "0.5>0.6", "=-2>=-3"),
        *('"c">"d"', "2, Mode>3, Mode", "Mode.SOFT>Mode.HARD", "return 7>return 8", "(5)>(6)"),
    ],
)
def test_a_fingerprint_notices_what_a_function_reads(library, edit):
    assert fingerprint(defined(CELL.replace(*edit.split(">")))) != fingerprint(defined(CELL))


def test_a_fingerprint_ignores_calls_comments_and_the_process(library):
    used = defined(f"# moved down\n{CELL}")
    used("an answer")
    script = f"{CELL}\nfrom playtune.games.bytecode import fingerprint\nprint(fingerprint(reward))"
    for seed in "12":
        environment = {"PYTHONHASHSEED": seed, "PYTHONPATH": f"{ROOT}/src:{library}"}
        shown = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert shown.strip() == fingerprint(used)


def test_what_a_recipes_file_holds_can_be_loaded_by_any_process(capsys):
    source = (ROOT / "tests/support/toy_games.py").read_text() + (
        "from playtune import GRPO, Recipe\n"
        "def right(episode): return episode.score\n"
        "recipe = Recipe(game=Colours(shades=2), stages=[GRPO(name='rl', rewards=[{}])])\n"
    )
    Path("whole.py").write_text(source.replace("[{}]", "[(right, 2)]"))
    settings = resolve(playtune.load_recipe("whole.py"), "whole", "smoke")
    plan = make_plan(type(settings)(**json.loads(settings.model_dump_json())))
    [reward] = plan.stages[0].rewards
    assert (reward.name, reward.weight, plan.game.single.game.shades) == ("right", 2, 2)
    Path("nameless.py").write_text(source.replace("[{}]", "[lambda e: 0, 'format']"))
    assert run_cli("ablate", "nameless.py", "--leave-one-out", "--profile", "smoke") == 2
    assert "cannot load lambda" in capsys.readouterr().err


@pytest.mark.slow
def test_the_manuals_example_runs_in_a_notebook_with_an_async_reward(monkeypatch):
    [example] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.S
    )
    cells = [example.replace("def brevity", "async def brevity"), "result"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    NotebookClient(notebook, timeout=None).execute()
    [shown] = notebook.cells[1].outputs
    assert "Reward: brevity" in shown.data["text/html"]
    values = playtune.load_run("runs/mine").metrics()["rewards/brevity/mean"].dropna()
    assert len(values) and all(values.between(-0.2, 0, inclusive="left"))
