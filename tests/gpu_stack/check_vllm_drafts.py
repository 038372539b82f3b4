"""Drafts on the real vLLM engine, with its rejection sampler."""

from collections import Counter

import pytest
import torch
from scipy import stats

from helpers import episode, plain_logprobs, rounding
from playtune.games.types import Turn
from playtune.models.drafts import Drafter
from playtune.models.samples import Request
from playtune.training.drafting import Drafting
from samplers import REQUESTS, gaps, shaken

PROMPT = REQUESTS[1].prompt


@pytest.fixture(scope="module")
def backend(load):
    backend = load(drafts=True, max_num_seqs=64)
    backend.restore(shaken(backend, 1))
    backend.chat.stop_ids = frozenset()
    return backend


def sample(backend, drafter, requests, temperature, max_tokens):
    backend.decoded.clear()
    with backend.drafting(drafter), backend.player(temperature, None, max_tokens) as player:
        return player.sample(requests)


def drafter_of(answers):
    return Drafter().after(Turn([], "", PROMPT, answer.ids) for answer in answers)


def test_drafts_save_engine_steps_and_keep_the_log_probabilities(backend, record_property):
    requests = [Request(PROMPT, seed) for seed in range(16)]
    earlier = sample(backend, Drafter(), requests, 0.01, 24)
    assert backend.decoded == {"decode_steps": 24}
    requests = [Request(PROMPT, seed) for seed in range(16, 32)]
    answers = sample(backend, drafter_of(earlier), requests, 0.01, 24)
    for name, count in backend.decoded.items():
        record_property(name, count)
    assert 16 < backend.decoded["accepted_tokens"] <= backend.decoded["drafted_tokens"]
    assert [len(answer.ids) for answer in answers] == [24] * 16
    assert 0.01 * gaps(backend, None, requests, answers, 0.01).abs().max() < 2 * rounding(
        backend.model
    )
    assert answers == sample(backend, drafter_of(earlier), requests, 0.01, 24)


def test_a_drafted_token_is_drawn_no_more_often_than_the_model_says(backend):
    """The drafter is sure of one second token after each first one."""
    heat, draws = 0.15, 640
    requests = [Request(PROMPT, seed) for seed in range(draws)]
    [(ids, _)] = Counter(a.ids for a in sample(backend, Drafter(), requests, heat, 3)).most_common(
        1
    )
    sure = Drafter().after([Turn([], "", PROMPT, ids)] * 60)
    requests = [Request(PROMPT, seed) for seed in range(draws, 2 * draws)]
    answers = [a.ids for a in sample(backend, sure, requests, heat, 3) if a.ids[0] == ids[0]]
    assert backend.decoded["drafted_tokens"] >= len(answers) > 50
    with torch.no_grad():
        chance = float(plain_logprobs(backend.model, PROMPT, ids, heat)[1].exp())
    taken = sum(answer[1] == ids[1] for answer in answers)
    assert stats.binomtest(taken, len(answers), chance).pvalue > 0.001
    assert chance < 0.8  # so a sampler that accepted every draft would fail


def test_the_trial_runs_both_ways_on_the_engine(backend, monkeypatch):
    """The answers are greedy, since a rollout takes as many steps as its least predictable one."""
    monkeypatch.setattr(backend, "spec", backend.spec.model_copy(update={"max_answer_tokens": 16}))
    answers = sample(backend, Drafter(), [Request(PROMPT, seed) for seed in range(16)], 0, 16)
    played = [episode(prompt_ids=PROMPT, answer_ids=answer.ids) for answer in answers]
    drafting = Drafting(backend, 0, clock=lambda: backend.decoded["decode_steps"])
    drafting.after_rollout(played)
    assert drafting.is_faster is None and not drafting.in_use.answers
    drafting.after_rollout(played)
    assert drafting.is_faster and drafting.in_use.answers
