"""What both samplers must do, against Qwen3 written out in fp32."""

import torch

from helpers import plain_logprobs, rounding, shake_adapter
from playtune.models.samples import Request

REQUESTS = [Request(tuple(range(10, 10 + length)), length) for length in (4, 19, 40)]


def shaken(backend, seed, size=0.05):
    with backend.using(backend.base_weights):
        shake_adapter(backend.model, seed, size)
        return backend.snapshot()


@torch.no_grad()
def gaps(backend, weights, requests, answers, temperature=1.0):
    with backend.using(weights):
        return torch.cat(
            [
                torch.tensor(logprobs)
                - plain_logprobs(backend.model, each.prompt, ids, temperature)
                for each, (ids, logprobs) in zip(requests, answers, strict=True)
            ]
        )


def follows_each_swap(backend, requests):
    """Within one awake spell, so that a cache could carry another adapter's work."""
    adapters = [shaken(backend, 1), shaken(backend, 2), backend.base_weights]
    with backend.players(0.7, adapters, max_tokens=6) as players:
        sampled = [(slot, players[slot].sample(requests)) for slot in (0, 1, 2, 0)]
    worst = 0
    for slot, answers in sampled:
        found = [float(gaps(backend, e, requests, answers, 0.7).abs().max()) for e in adapters]
        worst = max(worst, own := found.pop(slot))
        assert own < 2 * rounding(backend.model) and min(found) > 2 * own, (slot, own, found)
    return worst


def ends_and_cuts_answers(backend):
    backend.restore(shaken(backend, 1))

    def greedy(max_tokens):
        with backend.player(0.0, max_tokens=max_tokens) as player:
            return [answer.ids for answer in player.sample(REQUESTS)]

    whole = greedy(7)
    assert list(map(len, whole)) == [7, 7, 7]
    with torch.no_grad():
        for request, ids in zip(REQUESTS, whole, strict=True):
            best = plain_logprobs(backend.model, request.prompt, ids, 0.01)
            assert best.min() * 0.01 > -2 * rounding(backend.model)  # the likeliest, or a near tie
    assert greedy(3) == [ids[:3] for ids in whole]
    backend.chat.stop_ids |= {stop := whole[0][4]}
    assert greedy(7) == [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in whole]
