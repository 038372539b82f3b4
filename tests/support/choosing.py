"""A whole step on legal moves, against autograd on the objective as the docs state it."""

from collections import defaultdict
from statistics import fmean

import torch

from helpers import gradient_of, plain_logprobs, relative_error, shake_adapter
from listing_games import MENU, Menu
from parity import step_of
from playtune import GRPO
from playtune.games.loading import load_guarded_game
from playtune.games.rewards import load_rewards
from playtune.training.auxiliary import AuxiliaryAdapters
from playtune.training.grpo import GameGRPOTrainer, collect

CASES = {
    "sampled": {},
    "cool": {"temperature": 0.7, "entropy_weight": 0.5},
    "uniform": {"kl_weight": 0.5, "kl_reference": "uniform"},
    "playouts": {"playouts": 2, "kl_weight": 0.5, "entropy_weight": 0.3},
}


def rollout_of(backend, game, stage, **options):
    auxiliary = AuxiliaryAdapters(backend, stage)
    return collect(
        backend, load_guarded_game(game, options, 0), load_rewards(["payoffs"]), stage, auxiliary, 0
    )


def legal_moves_error(backend, folder, case):
    """Return the relative error of the gradient."""
    stage = GRPO(name="play", groups=2, group_size=6, advantage_scale="none", **CASES[case])
    model, chat = backend.model, backend.chat

    def logprobs(messages):
        prompt = chat.prompt_ids(messages)
        answers = (chat.encode(text + chat.end_token) for text in MENU)
        return torch.stack(
            [plain_logprobs(model, prompt, a, stage.temperature).sum() for a in answers]
        )

    matches = [Menu().match("train", seed) for seed in (0, 1)]
    prompts = [match.begin().observations[0] for match in matches]
    shake_adapter(model, 0)
    references = [logprobs(prompt).detach().log_softmax(0) for prompt in prompts]
    if stage.kl_reference == "uniform":
        references = [torch.zeros_like(each).log_softmax(0) for each in references]
    trainer = GameGRPOTrainer(backend, stage, lambda _: rollout, folder)
    shake_adapter(model, 1)
    rollout = rollout_of(backend, Menu(), stage)
    ours, _ = step_of(trainer, 0)

    games = defaultdict(list)
    for episode in rollout.episodes:
        games[episode.seed % 2].append(episode)
    losses = []
    for side, (match, prompt, reference) in enumerate(
        zip(matches, prompts, references, strict=True)
    ):
        whole = logprobs(prompt)
        logs, mean = whole.log_softmax(0), fmean(game.score for game in games[side])
        policy = logs.exp()
        sampled = sum((g.score - mean) * logs[list(MENU).index(g.text)] for g in games[side]) / 6
        share = 16 / (16 + 5) if stage.playouts else 0
        objective = share * policy @ policy.new_tensor(list(match.scores.values()))
        mass = min(float(whole.detach().exp().sum()), 0.98)
        objective += (1 - share) * sampled + mass * whole.logsumexp(0) + (1 - mass) * whole.mean()
        objective -= policy @ (stage.entropy_weight * logs + stage.kl_weight * (logs - reference))
        losses.append(-objective / 2)
    return relative_error(ours, gradient_of(model, losses))
