"""Training with many turns and two seats, through whole runs and against plain gradients."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import seats
from faulty_games import write_game
from helpers import (
    ROOT,
    on_call,
    plain_logprobs,
    read_json,
    read_lines,
    run_cli,
    sets,
    settings_for,
    shaken_backend,
    terminate,
    tokens_run,
)
from playtune import GRPO, Turn, load_recipe
from playtune.config.profiles import PROFILES
from playtune.config.resolve import resolve
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_guarded_game
from playtune.games.loop import Decision, ScriptedPlayer, play, play_seated
from playtune.games.rewards import compute_rewards, load_rewards
from playtune.models.backends.cpu import CpuBackend
from playtune.storage.directory import RunDirectory
from playtune.storage.documents import flat
from playtune.training.advantages import compute_advantages, discounted
from playtune.training.critic import Critic
from playtune.utils.errors import TrainingStopped
from robustness import outcome

QUICK = sets("export=false", "final_games=16", "validation_games=8")
TINY = sets(
    *("game.rounds=6", "sft.learning_rate=3e-3", "sft.steps=60", "play.group_size=24"),
    *("play.steps=110", "play.eval_every=0", "play.entropy_weight=0.6"),
    *("export=false", "checks.template=off"),
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def smoke(recipe, out, *options):
    return run_cli(recipe, "--profile", "smoke", "--out", out, *options)


@pytest.fixture(scope="module")
def dilemma(tmp_path_factory):
    out = tmp_path_factory.mktemp("ipd") / "run"
    assert smoke("ipd_adalign", out, "--steps", 2, *sets("game.rounds=3", "final_games=32")) == 0
    return out


def test_the_dilemma_reports_its_scores_and_its_five_states(dilemma):
    metrics = read_json(dilemma / "summary.json")["final"]["metrics"]
    episodes = read_lines(dilemma / "episodes/final_model.jsonl")
    for name, opponent in (
        ("self_play", "self"),
        ("vs_cooperator", "cooperator"),
        ("vs_defector", "defector"),
    ):
        own = [each for each in episodes if each["opponent"] == opponent]
        assert [each["seat"] for each in own] == [0, 1] * 4
        assert metrics[name] == pytest.approx(sum(sum(each["payoffs"]) for each in own) / 24)
    assert re.search(
        r"start +CC +CD +DC +DD\n +p_cooperate( +\d\.\d\d){5}",
        (dilemma / "training.log").read_text(),
    )


def test_the_odds_of_cooperating_are_the_plain_models(dilemma):
    backend = CpuBackend(settings_for(adapter=str(dilemma / "adapters/play")))
    metrics, chat = read_json(dilemma / "summary.json")["final"]["metrics"], backend.chat
    for state, messages in load_guarded_game("ipd", {}, 0).situations().items():
        odds = plain_logprobs(backend.model, chat.prompt_ids(messages), chat.answer_ids("A"))
        assert metrics[f"p_cooperate/{state}"] == pytest.approx(odds.sum().exp().item(), abs=0.02)


@pytest.mark.slow
def test_alignment_reciprocates_where_plain_grpo_defects(tiny_model):
    shutil.copytree(tiny_model, "model")  # whose prompts end with the state
    Path("model/chat_template.jinja").write_text("{{ messages[-1].content }}")
    found, game = {}, str(ROOT / "tests/support/terse_dilemma.py")
    for name, own in (
        ("ipd_naive", sets("play.steps=30")),
        ("ipd_adalign", sets("play.final_entropy_weight=0.3")),
    ):
        Path("terse.py").write_text(
            "from dataclasses import replace\nfrom playtune import load_recipe\n"
            f"recipe = replace(load_recipe({name!r}), game={game!r})"
        )
        assert smoke("terse.py", name, "--model", "model", *TINY, *own) == 0
        summary = read_json(Path(name, "summary.json"))
        found[name], start = summary["final"]["metrics"], summary["validation"][0]["metrics"]
        assert abs(start["p_cooperate/CC"] - start["p_cooperate/CD"]) < 0.15
    assert found["ipd_naive"]["self_play"] <= 1.5
    assert found["ipd_adalign"]["self_play"] >= 2.5 and found["ipd_adalign"]["vs_defector"] >= 0.75


def test_the_two_dilemma_recipes_differ_in_the_estimator_alone():
    for profile in PROFILES:
        naive, aligned = (
            dict(flat(resolve(load_recipe(name), "ipd", profile).model_dump()))
            for name in ("ipd_naive", "ipd_adalign")
        )
        assert naive != aligned and naive == aligned | {"play.estimator": "group"}


def test_a_learner_exploits_a_frozen_adapter_which_stays_as_it_was(dilemma, capsys):
    """The opponent is taught always to cooperate, so the best reply earns 5 a round."""
    start = ["--adapter", dilemma / "adapters/sft", "--skip-sft", *QUICK, *sets("game.rounds=3")]
    Path("meek.py").write_text("def reward(episode):\n    return episode.facts['moves'].count('C')")
    quickly = sets("play.entropy_weight=0", "play.learning_rate=3e-3", "play.steps=16")
    assert smoke("ipd_naive", "meek", *start, *quickly, "--rewards", "meek.py") == 0
    against = sets("frozen=meek/adapters/play", "play.opponents=frozen")
    assert smoke("ipd_naive", "run", *start, *quickly, *against) == 0
    for name in ("train_play", "final_model", "final_start", "final_random_play"):
        episodes = read_lines(Path(f"run/episodes/{name}.jsonl"))
        theirs = "".join(each["facts"]["opponent_moves"] for each in episodes)
        assert {each["opponent"] for each in episodes} == {"frozen"}
        assert theirs.count("C") > 0.9 * len(theirs)
    final = read_json(Path("run/summary.json"))["final"]
    assert final["metrics"]["vs_frozen"] > 4.5 and final["vs"]["start"]["mean"] > 0.5
    assert run_cli("eval", "run", "--out", "again") == 0
    assert read_json(Path("again/summary.json"))["final"]["score"] == final["score"]
    assert smoke("ipd_naive", "other", *against) == 2
    assert f"Pass --model {dilemma / 'base_model'}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        [
            "play.opponents=self,pool,tit_for_tat",
            "play.snapshot_every=1",
            "play.pool_size=2",
            "play.estimator=seat",
        ],
        [
            "play.opponents=second",
            "play.updates_per_rollout=2",
            "play.kl_weight=0.1",
            "final_adapter=best",
        ],
        [
            "play.critic=true",
            "play.branches=true",
            "play.opponents=self,random",
            "play.updates_per_rollout=2",
        ],
    ],
)
def test_every_kind_of_opponent_and_estimator_resumes_exactly(dilemma, flags):
    start = ["--adapter", dilemma / "adapters/sft", "--skip-sft", "--steps", 6, *QUICK]
    options = [*start, *sets("game.rounds=3", "play.group_size=4", "play.eval_every=2", *flags)]
    assert smoke("ipd_adalign", "whole", *options) == 0
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, RunDirectory, "add_metrics", 3, terminate)
        assert smoke("ipd_adalign", "cut", *options) == 143
    assert run_cli("ipd_adalign", "--resume", "--out", "cut") == 0
    assert outcome(Path("cut")) == outcome(Path("whole"))
    stored = [
        *Path("whole/adapters/play").rglob("*.safetensors"),
        *(dilemma / "adapters/sft").glob("*.safetensors"),
    ]
    assert len({each.read_bytes() for each in stored}) == 2 + ("play.opponents=second" in flags)


def test_each_seat_samples_from_its_own_adapter_and_teaches_only_that(tiny_model, tmp_path):
    found = seats.errors(lambda **flags: shaken_backend(tiny_model, **flags), tmp_path)
    assert len(found) == 9 and {name: each for name, each in found.items() if each > 1e-4} == {}


def test_a_critic_learns_the_exact_values_of_fixed_play(tiny_model):
    # Both seats toss a coin, then copy the other, so the second round swaps the payoffs.
    exact = {"start": 2.25 + 0.9 * 2.25, "CC": 3, "CD": 5, "DC": 0, "DD": 1}
    game = load_guarded_game("ipd", {"rounds": 2}, 0)

    def copier(opening):
        def move(messages):
            news = messages[-1]["content"]
            return opening if news == "First round." else news[-2]

        return ScriptedPlayer(move)

    tosses = [[copier(first), copier(second)] for first in "AB" for second in "AB"]
    played = play_seated(game, "train", range(4), tosses, 0)
    rewards = 0.2 * np.array([[each.payoffs for each in match] for match in played])
    backend = shaken_backend(tiny_model)
    stage = GRPO(name="rl", rewards=["payoffs"], groups=1, discount=0.9, critic=True)
    head = {name: each.requires_grad_() for name, each in Critic.fresh_head(backend).items()}
    critic = Critic(backend, backend.live, head)
    optimizer = torch.optim.Adam([*backend.live.values(), *head.values()], 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    for _ in range(400):
        values, prompts = critic.estimate(played, discounted(rewards, 0.9))
        targets = compute_advantages(stage, rewards, [], [], values, {}).value_targets
        optimizer.zero_grad()
        sum(critic.losses([(own, targets[place]) for place, own in prompts.items()])).backward()
        optimizer.step()
        schedule.step()
    prompts = {state: backend.chat.prompt_ids(own) for state, own in game.situations().items()}
    found = critic.values(list(prompts.values()))
    assert {state: found[own] / 0.2 for state, own in prompts.items()} == pytest.approx(
        exact, abs=0.15
    )


def test_a_critic_learns_within_a_run_and_says_how_well(dilemma):
    start = ["--adapter", dilemma / "adapters/sft", "--skip-sft", "--steps", 30, *QUICK]
    flags = [
        "game.rounds=3",
        "play.critic=true",
        "play.opponents=cooperator",
        "game.payoffs=[5,5,5,5]",  # so that a value depends only on the rounds that are left
        "checks.all=off",
        "play.estimator=group",
    ]
    assert smoke("ipd_adalign", "run", *start, *sets(*flags)) == 0
    steps = [each["scalars"] for each in read_lines(Path("run/metrics.jsonl"))]
    losses = [each["train/critic_loss"] for each in steps]
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
    explained = [each["train/critic_explained_variance"] for each in steps]
    assert explained[0] == pytest.approx(0, abs=1e-6) and explained[-1] > 0.2


def test_both_seats_share_a_sampler_call_and_repeats_cost_no_pass(tiny_model):
    backend, calls = shaken_backend(tiny_model, max_answer_tokens=1), []
    sample, passes = backend.sample, tokens_run(backend.model)
    backend.sample = lambda requests, *more: calls.append(len(requests)) or sample(requests, *more)
    with backend.player(0.01) as player:
        play(load_guarded_game("ipd", {}, 0), "train", range(50), [player] * 2, 0)
    assert calls == [100] * 10 and len(passes) <= 5


def test_a_remembered_prompt_gives_the_answer_that_a_fresh_one_would(tiny_model):
    backend = shaken_backend(tiny_model, max_answer_tokens=2)
    decisions = [Decision([{"role": "user", "content": "?"}], seed) for seed in range(40)]
    with backend.player(0.3) as player:
        first, again = player.answer(decisions), player.answer(decisions[::-1])
    assert [each.answer_ids for each in first] == [each.answer_ids for each in again[::-1]]
    assert len({each.answer_ids for each in first}) > 5


def test_a_match_that_outgrows_the_context_is_ended_and_counted(dilemma):
    start = ["--adapter", dilemma / "adapters/sft", "--skip-sft", "--steps", 1, *QUICK]
    flags = sets(
        "game.conversation=true",
        "context=150",
        "checks.flat_reward=off",
        "checks.reward_hacking=off",
    )
    assert smoke("ipd_adalign", "run", *start, *flags) == 0
    summary = read_json(Path("run/summary.json"))
    assert summary["final"]["outgrown"] == 16 and "outgrown" in [
        each["check"] for each in summary["warnings"]
    ]
    for each in read_lines(Path("run/episodes/final_model.jsonl")):
        assert each["outgrown"] and not each["valid"] and 1 < len(each["turns"]) < 10
        assert all(turn["prompt_tokens"] <= 147 for turn in each["turns"])


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("trust_and_split", ["sft.steps=60", "play.steps=2"]),
        ("tictactoe_selfplay", ["sft.steps=10", "play.steps=2"]),
        ("portfolio_quarterly", ["sft.steps=10", "play.steps=2"]),
        ("portfolio_quarterly", ["game.all_in=false", "sft.steps=50", "play.steps=1"]),
        (
            "v2_phase_all",
            [
                "game.quarterly=true",
                "sft.steps=50",
                "grpo.game.quarters=4",
                "game.quarters=4",
                "grpo.steps=1",
                "grpo.rewards=payoffs,format,sharpe",
            ],
        ),
    ],
)
def test_the_other_recipes_train(recipe, flags):
    assert smoke(recipe, "run", *QUICK, *sets(*flags)) == 0
    last = read_lines(Path("run/metrics.jsonl"))[-1]["scalars"]
    assert last["grad_norm"] > 0 and last["rollout/turns/mean"] > 1


@pytest.mark.parametrize(
    ("recipe", "flag", "message"),
    [
        ("ipd_adalign", "play.opponents=tit_fortat", "Did you mean tit_for_tat"),
        ("ipd_adalign", "play.opponents=second,self", "Name it alone"),
        ("ipd_naive", "play.opponents=frozen", "--set frozen=FOLDER"),
        ("ipd_naive", "frozen=nowhere", "nowhere has no readable adapter_config.json"),
        ("v2_phase_all", "frozen=nowhere", "needs a game of two seats"),
        ("ipd_naive", "play.branches=true", "needs estimator=aligned"),
        ("ipd_naive", "game.labels=a,A", "two different words"),
        ("v2_phase_all", "grpo.estimator=aligned", "needs a game of two seats"),
        ("tictactoe_selfplay", "play.critic=true", "optimizer=adamw"),
        ("tictactoe_selfplay", "game.name=hearts", "for two players"),
        ("tictactoe_selfplay", "game.evaluate_against=nobody", "can name only opponents"),
    ],
)
def test_settings_that_cannot_work_are_refused(capsys, recipe, flag, message):
    assert smoke(recipe, "run", "--set", flag) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


def test_a_reward_by_round_must_fit_the_rounds():
    Path("short.py").write_text("def reward(episode):\n    return episode.payoffs[1:]\n")
    game = load_guarded_game("ipd", {"rounds": 3}, 0)
    episodes = play(game, "train", [0], [seats.ALWAYS_A] * 2, 0)
    payoffs, format_reward, short = load_rewards(["payoffs", "format", "short.py"])
    first_seat = [each[0] for each in compute_rewards([payoffs, format_reward], episodes)]
    assert first_seat == [[3, 3, 3], [0, 0, 0.1]]
    with pytest.raises(TrainingStopped, match="returned 2 values for a match of 3 rounds"):
        short(episodes)


@pytest.mark.parametrize(
    ("part", "code", "message"),
    [
        ("step", "end(score=numpy.random.rand())", "its score differed"),
        (
            "begin",
            "Step({0: [{'role': 'user', 'content': str(time.time_ns())}]})",
            "its observations differed",
        ),
        (
            "step",
            "end(score=1) if moves[0] == '12' else Step({0: ASK})",
            "has not ended after 1,000 turns",
        ),
        ("step", "end(score=int(moves[0]))", "line 7: ValueError"),
    ],
)
def test_the_conformance_check_finds_a_faulty_game(tmp_path, capsys, part, code, message):
    assert len(list(check_conformance(load_guarded_game(write_game(tmp_path), {}, 0)))) == 2
    assert run_cli("check", write_game(tmp_path, **{part: code})) == 3
    assert message in capsys.readouterr().err


def test_the_game_in_the_docs_conforms_and_trains(capsys):
    page = (ROOT / "docs/environments.md").read_text()
    game, recipe, _ = re.findall(r"^```python\n(.*?)^```", page, flags=re.S | re.M)
    Path("twenty_one.py").write_text(game)
    Path("race.py").write_text(recipe)
    assert len(game.splitlines()) <= 43 and run_cli("check", "twenty_one.py") == 0
    assert smoke("race.py", "mine", "--steps", 1, *QUICK) == smoke("twenty_one.py", "run") == 0
    assert "matches end, and repeat" in capsys.readouterr().out
    assert read_json(Path("run/summary.json"))["final"]["vs"]["base"]["lo"] > 0


def test_a_second_adapter_comes_with_its_first_and_leaves_with_its_stage(dilemma):
    def run(out, start, *flags):
        options = ["--adapter", start, "--skip-sft", *QUICK, *sets("game.rounds=3", *flags)]
        assert smoke("ipd_naive", out, *options) == 0
        return [each["turns"] for each in read_lines(Path(out, "episodes/final_model.jsonl"))]

    both = run("two", dilemma / "adapters/sft", "play.opponents=second", "play.steps=3")
    assert run("again", "two/adapters/play", "play.steps=0") == both
    run("one", "two/adapters/play", "play.steps=1")
    assert not Path("one/adapters/play/second").exists()


def test_what_an_outgrown_match_loses_is_charged_to_its_last_move():
    class Forgetful:
        def answer(self, decisions):
            fits = [len(each.messages) < 6 for each in decisions]
            return [Turn([], '{"weights": {"OIL": 1}}') if each else None for each in fits]

    options = {"quarterly": True, "quarters": 5, "conversation": True}
    [episode] = play(load_guarded_game("portfolio", options, 0), "train", [0], [Forgetful()], 0)
    assert episode.outgrown and len(episode.payoffs) == 2 and episode.payoffs[1] < -2
    assert sum(episode.payoffs) == pytest.approx(episode.score)
