import random
from collections import Counter
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from choosing import CASES, legal_moves_error, rollout_of
from helpers import branching_rows, plain_logprobs, prefixes, shaken_backend, tokens_run
from listing_games import MENU, Gamble, Menu, RaceToSix
from playtune import GRPO, ConfigError, Episode, Turn
from playtune.games.loading import load_guarded_game
from playtune.games.loop import Decision
from playtune.games.rewards import Reward, load_rewards
from playtune.models.choosing import ChoosingPlayer
from playtune.models.random_qwen3 import build_random_model
from playtune.models.samples import Completion, Sample
from playtune.training.advantages import against_positions
from playtune.training.auxiliary import AuxiliaryAdapters
from playtune.training.grpo import GameGRPOTrainer, collect
from playtune.training.muon import Muon
from playtune.training.reference import KlReference
from playtune.training.trainer import Hooks

ASKED = [{"role": "user", "content": "Say the colour."}]


@pytest.fixture
def backend(tiny_model):
    return shaken_backend(tiny_model)


def stage(**settings):
    return GRPO(name="play", **{"advantage_scale": "none", "groups": 2, "group_size": 2} | settings)


@pytest.mark.parametrize("budget", [4, 1024])  # the small one splits a position over passes
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_the_renormalised_policy(tiny_model, tmp_path, case, budget):
    backend = shaken_backend(tiny_model, token_budget=budget)
    assert legal_moves_error(backend, tmp_path, case) < 1e-3


def test_moves_are_drawn_by_their_renormalised_probabilities_and_read_once(backend):
    texts, chat = ["a", "b", "c", "d"], backend.chat
    prompt, answers = chat.prompt_ids(ASKED), [chat.answer_ids(text) for text in texts]
    with torch.no_grad():
        whole = [plain_logprobs(backend.model, prompt, ids, 3.0).sum() for ids in answers]
    counts = tokens_run(backend.model)
    with backend.player(3.0) as model:
        player = ChoosingPlayer(model, lambda _: texts, 8)
        turns = [
            t
            for n in (0, 2000)
            for t in player.answer([Decision(ASKED, n + i) for i in range(2000)])
        ]
    drawn = Counter(turn.text for turn in turns)
    expected = torch.stack(whole).softmax(0).tolist()
    assert [drawn[text] / 4000 for text in texts] == pytest.approx(expected, abs=0.025)
    assert sum(counts) == len(prefixes([prompt + ids[:-1] for ids in answers]))
    assert all(turn.answer_ids == answers[texts.index(turn.text)] for turn in turns)


@pytest.mark.parametrize("kept", [2**30, 40_000])  # the small cache starts again many times
def test_later_turns_read_only_what_is_new(backend, monkeypatch, kept):
    monkeypatch.setattr("playtune.models.prefix_tree.cache.KEPT_BYTES", kept)
    rows = branching_rows(0)
    turns = [rows, [Sample(row.ids, row.answer) for row in rows], rows[:3]]
    with torch.no_grad():
        expected = [
            [float(plain_logprobs(backend.model, row.prompt, row.answer, 0.7).sum()) for row in own]
            for own in turns
        ]
    counts = tokens_run(backend.model)
    with backend.player(0.7) as model:
        found = [model.read(own) for own in turns[:2]]
        computed = sum(counts)
        found.append(model.read(turns[2]))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    distinct = len(prefixes(row.inputs for row in turns[1]))
    assert (computed < distinct + len(rows)) == (kept == 2**30)


def test_each_adapter_reads_and_samples_with_its_own_weights(backend):
    def turns(player, texts):
        [turn] = ChoosingPlayer(player, lambda _: texts, 8).answer([Decision(ASKED, 0)])
        return turn.answer_ids, round(sum(turn.sampler_logprobs), 3)

    adapters, alone = [backend.snapshot(), backend.base_weights], {}
    for slot, weights in enumerate(adapters):
        for texts in ((), ("a", "b")):
            with backend.player(1.0, weights, 4) as player:
                alone[slot, texts] = turns(player, texts)
    order = random.Random(0).choices(list(alone), k=24)
    with backend.players(1.0, adapters, 4) as players:
        assert [turns(players[slot], texts) for slot, texts in order] == [alone[k] for k in order]
    assert len(set(map(repr, alone.values()))) == 4


def test_after_reasoning_the_choices_hold_for_the_final_answer(tmp_path, monkeypatch):
    build_random_model(tmp_path, ["The quick brown fox."], thinks=True)
    backend = shaken_backend(tmp_path, thinking=True)
    chat = backend.chat
    thought = chat.encode("<think>\nThe fox.\n</think>")
    said = [thought + chat.answer_ids("\n\nno legal move"), chat.encode("<think>\nThe fox")]
    written = [Completion(ids, (-0.5,) * len(ids)) for ids in said]
    monkeypatch.setattr(backend, "sample", lambda requests, *_: written * (len(requests) // 2))
    rollout = rollout_of(backend, Menu(), stage(groups=1))
    chose, rambled = (episode.turns[0] for episode in rollout.episodes)
    assert chose.move in MENU and chose.text == f"<think>\nThe fox.\n</think>\n\n{chose.move}"
    assert chose.answer_ids == thought + chat.answer_ids(f"\n\n{chose.move}")
    assert rambled.truncated and rambled.move == "" and not rollout.episodes[1].valid
    [position] = rollout.positions()
    assert {move.prompt for move in position.moves} == {chose.prompt_ids + thought}
    reasoning, cut = rollout.samples()
    assert (reasoning.answer, cut.answer) == (thought, said[1])
    assert reasoning.advantage > 0 > cut.advantage


@pytest.mark.parametrize(
    ("text", "cause"), [("z" * 20, "Raise max_answer_tokens"), ("a<|im_end|>", "end token")]
)
def test_a_move_that_free_decoding_could_not_write_is_refused(backend, text, cause):
    with pytest.raises(ConfigError, match=cause), backend.player(1.0) as model:
        ChoosingPlayer(model, lambda _: ["a", text], 8).answer([Decision(ASKED, 0)])


def test_playouts_find_the_values_of_random_play(backend):
    def value(total):
        """For the seat that has just made this total."""
        return 1 if total >= 6 else -fmean(value(total + more) for more in (1, 2))

    rollout = rollout_of(backend, RaceToSix(), stage(playouts=500, groups=12))
    turns = {turn.prompt_ids: turn for episode in rollout.episodes for turn in episode.turns}
    assert len(rollout.move_values) == len(turns) > 3
    for (prompt, _), found in rollout.move_values.items():
        total = int(turns[prompt].messages[-1]["content"][-2])
        gap = value(total + 1) - value(total + 2)
        assert found == pytest.approx([gap / 2, -gap / 2], abs=0.08)


def test_a_copy_that_knows_the_hidden_card_is_right_on_average(backend):
    """Each visit's own playouts say to gamble three times in five."""
    pulls, policy = [], None
    for seed in range(600):
        backend.spec = backend.spec.model_copy(update={"seed": seed})
        rollout = rollout_of(backend, Gamble(), stage(groups=1, playouts=1, estimator="position"))
        [position] = rollout.positions()
        policy = torch.tensor(position.legal.logprobs).softmax(0).numpy()
        idle = replace(position, values=0 * position.values).samples(0, 0)[0].advantage
        pulls.append((position.samples(0, 0)[0].advantage - idle) / policy.prod())
    assert fmean(pull > 0 for pull in pulls) > 0.5
    assert fmean(pulls) == pytest.approx(-0.6, abs=0.25)


def test_playouts_at_poker_find_the_values_that_a_seat_could_know(backend):
    """Each playout knows both cards. The gaps are those between betting and not, worked by hand."""
    gaps = {"They bet.": (-1, 1, 3), "They checked.": (0.5, 0.5, 0.5)}
    own = stage(groups=400, playouts=1000, temperature=100)
    backend.spec = backend.spec.model_copy(update={"max_answer_tokens": 16})
    rollout = rollout_of(backend, "openspiel", own, name="kuhn_poker")
    said = {t.prompt_ids: t.messages[-1]["content"] for e in rollout.episodes for t in e.turns}
    found = {said[prompt]: np.diff(lead)[0] for (prompt, _), lead in rollout.move_values.items()}
    for story, by_card in gaps.items():
        for card, gap in zip(("Jack", "Queen", "King"), by_card, strict=True):
            [ours] = [v for text, v in found.items() if f"{card}. {story}" in text]
            assert ours == pytest.approx(gap, abs=0.5 if card == "Queen" else 0.15)


def test_playouts_are_valued_by_the_stages_rewards(backend):
    [payoffs], own = load_rewards(["payoffs"]), stage(playouts=1)
    rewards = [Reward("length", 2.0, payoffs.code, lambda episode: len(episode.text))]
    game = load_guarded_game(Menu(), {}, 0)
    rollout = collect(backend, game, rewards, own, AuxiliaryAdapters(backend, own), 0)
    lengths = np.array([len(text) for text in MENU])
    assert len(rollout.move_values) == 2
    for found in rollout.move_values.values():
        assert found == pytest.approx(2 * (lengths - lengths.mean()))


@pytest.mark.parametrize("seed", range(5))
def test_a_turn_is_held_against_the_other_matches_that_met_its_prompt(seed):
    rng = random.Random(seed)
    turns = [
        tuple(Turn([], "", (rng.randrange(12),), round=n // 2) for n in range(rng.randint(0, 5)))
        for _ in range(8)
    ]
    episodes = [Episode(score=0, split="train", seed=0, seat=0, turns=own) for own in turns]
    returns, by_round = np.random.default_rng(seed).normal(size=(2, 8, 3))
    found = against_positions(by_round, returns, episodes, np.ones(8, bool))
    for index, own in enumerate(turns):
        for number, turn in enumerate(own):
            others = [
                returns[other, theirs.round]
                for other in set(range(8)) - {index}
                for theirs in turns[other]
                if theirs.prompt_ids == turn.prompt_ids
            ]
            place = index, turn.round
            expected = returns[place] - fmean(others) if others else by_round[place]
            assert found[index, number] == pytest.approx(expected)


@pytest.mark.parametrize("momentum", [0.0, 0.8])
def test_muon_takes_the_steps_of_torchs_own(momentum):
    torch.manual_seed(0)
    shapes = [(4, 24), (24, 4), (4, 24), (8, 8)]
    ours, theirs = ([torch.zeros(shape, requires_grad=True) for shape in shapes] for _ in "ab")
    plain = torch.optim.Muon(theirs, 0.1, 0, momentum, adjust_lr_fn="match_rms_adamw")
    muon = Muon(ours, 0.1, momentum)
    for step in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn(one.shape) * step
            other.grad = one.grad.clone()
        muon.step(), plain.step()
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other).norm() < 0.04 * other.norm()  # torch's rounds to bf16


def test_the_reference_reads_an_answer_once_and_forgets_the_least_used(backend, monkeypatch):
    monkeypatch.setattr("playtune.training.reference.MOST_KEPT_TOKENS", 4)
    a, b, c = rows = [Sample((5, 6), (token, 9)) for token in (10, 11, 12)]
    expected = [plain_logprobs(backend.model, row.prompt, row.answer).tolist() for row in rows]
    asked = []

    def read(samples):
        asked.append(samples)
        return backend.reader.logprobs(samples, 1.0)

    reference = KlReference(backend, backend.snapshot(), read)
    with backend.using(backend.base_weights):
        for wanted in ([a, b, a], [b, a], [c], [a], [b], rows):
            for row, found in zip(wanted, reference.logprobs(wanted), strict=True):
                assert found == pytest.approx(expected[rows.index(row)], abs=1e-4)
    assert asked == [[a, b], [c], [b], [c]]


def test_the_reference_is_renewed_and_momentum_reaches_adam(backend, tmp_path):
    own = stage(
        steps=7, warmup_steps=0, learning_rate=1e-3, kl_weight=0.1, kl_renew_every=3, momentum=0.25
    )
    kls = []
    hooks = Hooks(after_update=lambda _, scalars: kls.append(scalars["train/kl"]))
    trainer = GameGRPOTrainer(
        backend, own, lambda _: rollout_of(backend, Menu(), own), tmp_path, hooks
    )
    trainer.take_steps()
    assert [kl < 1e-9 for kl in kls] == [True, False, False, True, False, False, True]
    assert trainer.optimizer.param_groups[0]["betas"][0] == 0.25


@pytest.mark.parametrize(
    ("seats", "opponents", "momentum"),
    [(1, ["self"], 0.9), (2, ["self"], 0), (2, ["random", "pool"], 0), (2, ["random"], 0.9)],
)
def test_only_self_play_goes_without_momentum(seats, opponents, momentum):
    assert stage(opponents=opponents).momentum_for(seats) == momentum
