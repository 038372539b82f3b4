"""The drafter, and the CPU sampler when it checks drafts."""

import random

import pytest
import torch

from helpers import branching_rows, episode, plain_logprobs, shaken_backend
from playtune.games.types import Turn
from playtune.models import drafts
from playtune.models.drafts import Drafter
from playtune.models.samples import Request, Sample
from playtune.training.drafting import Drafting

PROMPT = (1, 2, 3)


def knowing(answers, prompt=PROMPT):
    return Drafter().after(Turn([], "", prompt, tuple(answer)) for answer in answers)


def test_a_repeated_answer_is_drafted_up_to_its_last_token():
    drafter = knowing([range(10, 25)] * 90)
    assert drafter.draft((*PROMPT, 10), running=1, pass_cost=16) == tuple(range(11, 19))
    assert drafter.draft((*PROMPT, *range(10, 21)), 1, 16) == (21, 22, 23)
    assert drafter.draft((*PROMPT, 99), 1, 16) == ()


def test_a_doubtful_token_is_drafted_only_when_few_answers_share_a_pass():
    """After (10, 11), two answers in three go on with 12. A draft pays below 2 * 16 answers."""
    drafter = knowing([(10, 11, 12, 0), (10, 11, 12, 0), (10, 11, 13, 0)] * 100)
    assert drafter.draft((*PROMPT, 10, 11), running=30, pass_cost=16) == (12,)
    assert drafter.draft((*PROMPT, 10, 11), running=34, pass_cost=16) == ()


def test_answers_that_do_not_repeat_get_no_drafts():
    rng = random.Random(0)
    answers = [rng.choices(range(200), k=40) for _ in range(60)]
    drafter = knowing(answers)
    assert not any(drafter.draft((*PROMPT, *answer[:9]), 4, 16) for answer in answers)


def test_only_the_latest_answers_are_kept(monkeypatch):
    monkeypatch.setattr(drafts, "MOST_KEPT_TOKENS", 7)
    drafter = knowing([(4, 4, 4), (5, 5, 5)]).after([Turn([], "", PROMPT, (6, 6))])
    assert drafter.answers == ((PROMPT, (5, 5, 5)), (PROMPT, (6, 6)))


class Cheating:
    """Drafts a known answer, with a mistake in some places, and runs past that answer's end."""

    def __init__(self, requests, answers, seed):
        self.rng = random.Random(seed)
        self.wholes = [each.prompt + ids for each, (ids, _) in zip(requests, answers, strict=True)]

    def draft(self, ids, *_):
        rest = next(whole[len(ids) :] for whole in self.wholes if whole[: len(ids)] == ids)
        guess = (*rest, 7, 7)[: self.rng.randint(0, 8)]
        return tuple(token if self.rng.random() < 0.8 else 9 for token in guess)


def with_and_without_drafts(backend, seed):
    backend.chat.stop_ids = frozenset(range(seed, 1024, 17))
    prompts = [row.prompt for row in branching_rows(seed)]
    requests = [Request(random.Random(n).choice(prompts), n) for n in range(40)]
    with backend.sampling():
        usual = backend.sample(requests, 0.2, 14)
    backend.decoded.clear()
    with backend.sampling(), backend.drafting(Cheating(requests, usual, seed)):
        return requests, usual, backend.sample(requests, 0.2, 14)


@pytest.mark.parametrize("seed", range(5))
def test_any_drafts_give_the_same_answers_at_the_plain_models_odds(tiny_model, monkeypatch, seed):
    def poisoned(tensor, *shape):
        return new_empty(tensor, *shape).fill_(torch.nan)

    new_empty, backend = torch.Tensor.new_empty, shaken_backend(tiny_model)
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    requests, usual, drafted = with_and_without_drafts(backend, seed)
    assert [answer.ids for answer in drafted] == [answer.ids for answer in usual]
    assert backend.decoded["decode_steps"] < 12
    assert 30 < backend.decoded["accepted_tokens"] < backend.decoded["drafted_tokens"]
    for request, (ids, logprobs) in zip(requests, drafted, strict=True):
        expected = plain_logprobs(backend.model, request.prompt, ids, 0.2)
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_update_reuses_the_activations_of_accepted_drafts(tiny_model):
    backend = shaken_backend(tiny_model)
    requests, usual, _ = with_and_without_drafts(backend, 0)
    samples = [Sample(each.prompt, ids) for each, (ids, _) in zip(requests, usual, strict=True)]
    with backend.one_step():
        with backend.sampling(), backend.drafting(Cheating(requests, usual, 1)):
            backend.sample(requests, 0.2, 14)
        scored = backend.reader.logprobs(samples, 1.0)
    for index, sample in enumerate(samples):
        expected = plain_logprobs(backend.model, sample.prompt, sample.answer)
        assert scored[index].tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("seconds", "is_on"), [(1, True), (3, False)])
def test_vllm_gets_drafts_only_after_they_win_its_trial(tiny_model, monkeypatch, seconds, is_on):
    backend, said = shaken_backend(tiny_model, max_answer_tokens=2), []
    monkeypatch.setattr(type(backend), "samples_with_vllm", True)
    backend.say, played = said.append, [episode(prompt_ids=PROMPT, answer_ids=(5, 6, 7))]
    drafting = Drafting(backend, 1.0, clock=iter([0, 50, 0, seconds, 0, 2]).__next__)
    drafting.after_rollout(played)
    assert not drafting.in_use.answers and not said
    for _ in range(2):
        drafting.after_rollout(played)
    resumed = Drafting(backend, 1.0, clock=None)
    resumed.load_state_dict(drafting.state_dict())
    resumed.after_rollout(played)
    assert len(resumed.in_use.answers) == 4 * is_on
    assert len(said) == 1 and f"at {2 / seconds:.2f} times the speed" in said[0]


def test_drafts_can_be_turned_off(tiny_model):
    drafting = Drafting(shaken_backend(tiny_model, drafts=False), 1.0)
    drafting.after_rollout([episode(prompt_ids=PROMPT, answer_ids=(5, 6, 7))])
    assert not drafting.in_use.answers
