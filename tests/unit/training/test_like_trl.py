"""TRL's own trainer is the oracle: the same completions get the same arguments and advantages."""

from copy import deepcopy

import numpy as np
import pytest
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, chat_template_utils
from trl import rewards as theirs

from playtune import GRPO, DatasetGame, Recipe
from playtune.config.resolve import resolve
from playtune.games.loop import play_seated
from playtune.models.chat import Chat
from playtune.models.player import ModelPlayer
from playtune.models.samples import Completion
from playtune.plan import make_plan
from playtune.training.advantages import compute_advantages
from playtune.training.matches import Matches, reward_matches
from playtune.training.rollout import Rollout
from tooling import ROWS, Counter, call, divide

SIZE = 4
ANSWERS = [r"<think>Hm.</think>\boxed{4}", r"\boxed{6}", "no no no no no no no no no", "skip 4"]


def by_trl(model, tokenizer, rows, turns, rewards, scale, folder, **options):
    config = GRPOConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        num_generations=SIZE,
        per_device_train_batch_size=SIZE * len(rows),
        reward_weights=[weight for _, weight in rewards],
        scale_rewards=scale,
        max_completion_length=2000,
        report_to=[],
    )
    functions, data = [each for each, _ in rewards], Dataset.from_list(rows)
    trainer = GRPOTrainer(
        str(model), functions, config, data, processing_class=tokenizer, **options
    )
    remaining = iter(turns)

    def generate(prompts, *_, **__):
        return [tokenizer.encode(each + "<|im_end|>") for each in next(remaining)], None

    trainer._generate_single_turn = generate
    trainer.model.train()
    batch = trainer._generate_and_score_completions(
        [deepcopy(r) for r in rows for _ in range(SIZE)]
    )
    return batch["advantages"].numpy(), trainer._metrics["train"]


def by_us(tokenizer, data, turns, rewards, scale, cap=2000, stage=None, **options):
    stage = GRPO(name="rl", rewards=rewards, advantage_scale=scale, **stage or {})
    recipe = Recipe(game=DatasetGame(data, **options), stages=[stage])
    flags = [("rl.groups", 3), ("rl.group_size", SIZE)]
    [planned] = make_plan(resolve(recipe, "recipe", "smoke", flags)).stages
    chat, remaining = Chat(tokenizer), iter(turns)
    player = ModelPlayer(
        chat, lambda _: [Completion(chat.answer_ids(e), ()) for e in next(remaining)], 10_000, None
    )
    seeds = [seed for seed in range(3) for _ in range(SIZE)]
    played = play_seated(planned.game, "train", seeds, [[player]] * len(seeds), 0)
    matches = Matches(played, [[0]] * len(seeds), {})
    earned = reward_matches(matches, planned.rewards, planned.stage, cap)
    found = compute_advantages(planned.stage, earned.total, matches.learners, [], None, {})
    rollout = Rollout.of_learners(planned.stage, 0, matches, earned, found, {})
    firsts = np.cumsum([0, *(len(each.turns) for each in rollout.episodes[:-1])])
    rows = [data[int(own[0].facts["row"].split()[-1])] for own in rollout.groups]
    return np.array([each.advantage for each in rollout.samples()])[firsts], rollout, rows


def spying(calls):
    def spy(**arguments):
        calls.append(arguments)
        arguments["log_metric"]("spied", 2), arguments["log_metric"]("spied", 4)
        return [None] * len(arguments["completions"])

    return spy


def assert_same(ours, expected, but=()):
    assert ours.keys() - {"episodes"} == expected.keys()
    for name in expected.keys() - {"trainer_state", "log_metric", "log_extra", *but}:
        assert ours[name] == expected[name], name
    assert type(ours["trainer_state"]) is type(expected["trainer_state"])


def choosy(completions, **_):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [None if "skip" in each else len(each) / 10 for each in texts]


@pytest.mark.parametrize(("ours", "scale"), [("none", "none"), ("trl", "group")])
@pytest.mark.parametrize("kind", ["chat", "plain"])
def test_rewards_and_advantages(tiny_model, tmp_path, kind, ours, scale):
    data = [{**row, "solution": ["$4$", "$6$", "?"][row["target"] % 3]} for row in ROWS]
    calls, turns = [], [ANSWERS + ANSWERS[::-1] + [ANSWERS[0], *ANSWERS[1:3], ANSWERS[0]]]
    rewards = [(choosy, 0.5), (spying(calls), 1)]
    if kind == "plain":  # where only `choosy` applies, and leaves one answer unjudged
        data = [row | {"prompt": row["prompt"][0]["content"]} for row in data]
    else:
        rewards += [(theirs.accuracy_reward, 2), (theirs.reasoning_accuracy_reward, 1)]
        rewards += [(theirs.think_format_reward, 1), (theirs.get_cosine_scaled_reward(40), 1)]
        rewards += [(theirs.get_repetition_penalty_reward(2), 1)]
        rewards += [(theirs.get_soft_overlong_punishment(20, 10), 0.3)]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    advantages, rollout, rows = by_us(tokenizer, data, turns, rewards, ours)
    expected, metrics = by_trl(tiny_model, tokenizer, rows, turns, rewards, scale, tmp_path)
    assert np.abs(expected).max() > 0.1 and advantages == pytest.approx(expected, abs=1e-5)
    assert_same(*calls)
    scalars = rollout.scalars()
    for name in ["spied", *(f"rewards/{each}/mean" for each in rollout.rewards if each != "spy")]:
        assert scalars[name] == pytest.approx(metrics[name][-1], abs=1e-5), name
    if kind == "chat":
        assert rollout.log.extras["solution"] == calls[1]["solution"]


def test_the_overlong_setting_is_trls_punishment_with_its_weight(tiny_model, tmp_path):
    tokenizer, turns = AutoTokenizer.from_pretrained(tiny_model), [ANSWERS * 3]
    cap = max(len(tokenizer.encode(each)) for each in ANSWERS) + 3
    stage = {"overlong_tokens": 10, "overlong_penalty": 0.3}
    advantages, rollout, rows = by_us(tokenizer, ROWS, turns, [(choosy, 1)], "none", cap, stage)
    rewards = [(choosy, 1), (theirs.get_soft_overlong_punishment(cap, 10), 0.3)]
    expected, _ = by_trl(tiny_model, tokenizer, rows, turns, rewards, "none", tmp_path)
    assert rollout.rewards["overlong"].min() == pytest.approx(-0.8)  # two tokens to spare
    assert advantages == pytest.approx(expected, abs=1e-5)


def test_tools_and_environments(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = chat_template_utils.qwen3_instruct_2507_chat_template
    options = {"tools": [divide], "environment_factory": Counter}
    _, _, rows = by_us(tokenizer, ROWS, [["Done"] * 12], [(choosy, 1)], "none", **options)
    first = [
        answer
        for row in rows
        for answer in (
            call("add", amount=row["target"]),
            f"Well.\n{call('divide', a=1, b=0)}\n{call('add', amount=100)}",
            call("subtract"),
            "No need",
        )
    ]
    calls, turns = [], [first, ["Done"] * 9]
    rewards = [(spying(calls), 1)]
    advantages, rollout, _ = by_us(tokenizer, ROWS, turns, rewards, "trl", **options)
    expected, _ = by_trl(tiny_model, tokenizer, rows, turns, rewards, "group", tmp_path, **options)
    assert expected.max() > 1 and advantages == pytest.approx(expected, abs=1e-5)
    assert_same(*calls, but=("environments", "completion_ids"))
    assert list(map(vars, calls[0]["environments"])) == list(map(vars, calls[1]["environments"]))
    assert list(rollout.rewards) == ["spy", "Counter"]
