"""Advantages by round, against worked examples."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers import episode
from playtune import GRPO
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play, play_seated, scripted_players
from playtune.training.advantages import compute_advantages, discounted, explained_variance
from playtune.training.branches import Branch, play_branches
from playtune.training.critic import Critic
from playtune.training.rollout import Rollout

GAME = load_guarded_game("ipd", {"rounds": 3}, timeout=0)
MOVES = [("CCD", "CDD"), ("DCC", "CCD"), ("CDC", "CCC")]
PLAIN = [
    [[-3.125, -4.25, -0.5], [2.5, 2, -3]],
    [[1.75, -0.5, -2], [-2, 2, 3]],
    [[1.375, 4.75, 2.5], [-0.5, -4, 0]],
]
ALIGNED = [
    [[-3.125, -5.03125, 1.6796875], [2.5, 0.671875, -3.203125]],
    [[1.75, -0.0625, -1.859375], [-2, 2.125, 2.75]],
    [[1.375, 4.0625, 2.5], [-0.5, -4.296875, -1.328125]],
]


def following(moves):
    left = iter(moves)
    return ScriptedPlayer(lambda _: "AB"["CD".index(next(left))])


def credit(critic=None, branches=None, learners=([0, 1],) * 3, **settings):
    played = [play(GAME, "train", [0], list(map(following, pair)), 0) for pair in MOVES]
    rewards = np.array([[each.payoffs for each in match] for match in played])
    stage = GRPO(
        name="rl",
        rewards=["payoffs"],
        groups=1,
        branches=bool(branches),
        **{"discount": 0.5} | settings,
    )
    values = critic.estimate(played, discounted(rewards, stage.discount))[0] if critic else None
    return compute_advantages(stage, rewards, learners, [1.0, 2.0], values, branches or {})


def test_advantage_alignment_on_the_worked_example():
    assert credit(estimator="aligned", alignment=0).by_round == pytest.approx(
        np.array(PLAIN), abs=1e-6
    )
    assert credit(estimator="aligned", alignment=0.5).by_round == pytest.approx(
        np.array(ALIGNED), abs=1e-6
    )


def test_the_group_estimator_counts_a_match_in_its_own_baseline():
    assert credit().by_round == pytest.approx(np.array(PLAIN) * 2 / 3)


def test_each_seat_has_a_baseline_of_its_own_learners():
    found = credit(estimator="seat", discount=1, learners=([0], [0, 1], [1]))
    # The totals are 4 and 9, 8 and 8, 11 and 6.
    assert found.by_round.tolist() == [
        [[each] * 3 for each in pair] for pair in ((3, 7), (7, 6), (10, 4))
    ]
    assert found.baselines == pytest.approx([0.9025 + 0.0975 * 6, 0.9025 * 2 + 0.0975 * 7])


def test_gae_on_a_worked_example():
    values = {
        "First round.": 4,
        "You picked A. They picked A.": 6,
        "You picked A. They picked B.": 2,
    }
    chat = SimpleNamespace(prompt_ids=lambda messages: messages[-1]["content"])
    critic = Critic(SimpleNamespace(chat=chat), {}, {"bias": torch.zeros(())})
    critic.values = lambda prompts: {each: values.get(each, 0) for each in prompts}
    found = credit(critic, gae_lambda=0.5)
    # Rewards 3, 0, 1 and values 4, 6, 2 give the errors 2, -5, -1.
    assert found.by_round[0, 0].tolist() == [2 - 5.25 / 4, -5 - 1 / 4, -1]
    assert found.value_targets[0, 0].tolist() == [4.6875, 0.75, 1]


def aligned_stage(**settings):
    return GRPO(name="rl", rewards=["payoffs"], estimator="aligned", discount=0.9, **settings)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("branches", [False, True])
def test_an_error_that_a_whole_group_shares_does_not_reach_alignment(seed, branches):
    dice = np.random.default_rng(seed)
    rewards, values = dice.random((2, 8, 2, 5))
    shared = np.repeat(dice.normal(0, 9, (2, 2, 5)), 4, axis=0)
    copies = {Branch(*place): dice.random(5) for place in np.ndindex(rewards.shape)}

    def found(values, **settings):
        stage = aligned_stage(groups=2, branches=branches, **settings)
        return compute_advantages(stage, rewards, [[0, 1]] * 8, [], values, copies).by_round

    assert found(values + shared) == pytest.approx(found(values))
    assert found(shared, gae_lambda=1) == pytest.approx(found(None))


def test_a_critic_blind_to_the_round_gives_no_reason_to_cooperate_with_a_coin():
    # Neither player reacts, so nothing can be shaped, and a defection is worth (2 + 1) / 2 more.
    defects = np.random.default_rng(0).integers(2, size=(20_000, 2, 10))
    rewards = np.array([3.0, 0, 5, 1])[2 * defects + defects[:, ::-1]]
    values = np.full(rewards.shape, discounted(rewards, 0.9).mean())
    stage = aligned_stage(groups=1, alignment=0.02, gae_lambda=0)
    found = compute_advantages(stage, rewards, [[0, 1]] * len(rewards), [], values, {}).by_round
    assert found[defects == 1].mean() - found[defects == 0].mean() == pytest.approx(1.5, abs=0.02)


def test_explained_variance_on_a_worked_example():
    # Two matches of two rounds. The critic knows half of their difference, and not the round.
    returns, values = np.array([[[9.0, 3]], [[7, 1]]]), np.array([[[1.0, 1]], [[0, 0]]])
    places, stage = list(np.ndindex(returns.shape)), aligned_stage(groups=1)
    assert explained_variance(stage, returns, values, places) == pytest.approx(1 - 0.25 / 1)
    assert explained_variance(stage, returns, 0 * values + 5, places) == pytest.approx(0)
    plain = stage.model_copy(update={"estimator": "group"})
    assert explained_variance(plain, returns, values, places) == pytest.approx(1 - 9.25 / 10)
    assert explained_variance(plain, returns, values, [(0, 0, 0), (1, 0, 0)]) == pytest.approx(0.75)
    assert explained_variance(stage, 0 * returns + 2, values, places) is None


def test_alignment_by_branches_on_a_worked_example():
    # In the first match, seat 0's baselines are 6.375, 4.75 and 1.5.
    rewards = ([5, 1, 1], [3, 1, 1], [3, 0, 0])
    branches = {Branch(0, 0, k): np.array(each) for k, each in enumerate(rewards)}
    found = credit(branches=branches, estimator="aligned", alignment=0.5).by_round[0, 0]
    # The branches' advantages are -0.625, -3.25 and -1.5, and their discounted sums so far:
    past = np.array([-0.625, -3.5625, -3.28125])
    assert found == pytest.approx(PLAIN[0][0] + 0.5 * past * PLAIN[0][1], abs=1e-6)


def test_a_branch_keeps_the_past_and_the_opponents_move_and_then_plays_on():
    answer = ["A"]
    ours, scripts = (
        ScriptedPlayer(lambda _: answer[0]),
        scripted_players(GAME, ["tit_for_tat", "random"]),
    )
    seating = [[ours, scripts["tit_for_tat"]], *[[scripts["random"], ours]] * 8]
    played = play_seated(GAME, "train", range(9), seating, 0)
    answer[0] = "B"
    branches = play_branches(GAME, played, seating, [[0], *[[1]] * 8], 1)
    actions = [branches[0, 0, k].action for k in range(3)]
    assert actions == ["DDD against CDD", "CDD against CCD", "CCD against CCC"]
    pairs = [
        (branches[match, 1, k].facts["opponent_moves"], played[match][0].facts["moves"], k)
        for match in range(1, 9)
        for k in range(3)
    ]
    assert all(copy[: k + 1] == first[: k + 1] for copy, first, k in pairs)
    assert any(copy != first for copy, first, _ in pairs)


def test_the_entropy_bonus_is_the_gradient_of_the_entropy():
    odds = np.array([0.25, 0.75])
    played = [
        episode(prompt_ids=(1,), answer_ids=(i,), sampler_logprobs=(np.log(odds[i]),))
        for i in (0, 1, 1, 1)
    ]
    junk = episode(valid=False, prompt_ids=(1,), answer_ids=(9,), sampler_logprobs=(-20,))
    unended = episode(truncated=True, prompt_ids=(1,), answer_ids=(8,), sampler_logprobs=(-20,))
    stage = GRPO(name="rl", rewards=["none"], entropy_weight=2, mask_truncated=False)
    *rows, cut, last = Rollout(stage, [*played, unended, junk], {}, np.zeros((1, 6))).samples()
    by_first_logit = np.mean([row.advantage * ((row.answer == (0,)) - odds[0]) for row in rows])
    assert by_first_logit == pytest.approx(2 * odds.prod() * np.log(odds[1] / odds[0]))
    assert cut.advantage == last.advantage == 0
