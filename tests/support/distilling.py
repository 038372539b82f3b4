"""A whole distillation step, against the textbook loss on whole logits, row by row."""

import pytest
import torch

from helpers import episode, gradient_of, plain_logits, relative_error, rounding
from parity import step_of
from playtune import Distill
from playtune.distillation.losses import top_k
from playtune.distillation.trainer import DistillTrainer

CASES = {
    "mixed": {"gold_weight": 0.25, "anchor_weight": 0.5},
    "sampled": {"gold_weight": 0, "anchor_weight": 0.5, "loss": "sampled"},
    "dropping": {"gold_weight": 0, "anchor_weight": 0, "drop_truncated": True},
}
TRUNCATED, K = 1, 5


def table(model, row):
    logits = plain_logits(model, row.ids)
    return logits[len(row.prompt) - 1 : -1].log_softmax(dim=-1)


def shake(backend, seed):
    rng = torch.Generator().manual_seed(seed)
    backend.restore(
        {
            name: each + 0.03 * torch.randn(each.shape, generator=rng)
            for name, each in backend.snapshot().items()
        }
    )


def distill_error(backend, teacher, folder, case, rows):
    """The gradient's relative error. The loss and the logged terms must be right too."""
    stage, model = Distill(steps=1, **CASES[case]), backend.model
    with torch.no_grad(), teacher.backend.using(teacher.weights):
        taught = [table(teacher.backend.model, row) for row in rows]
    shake(backend, 1)
    with torch.no_grad():
        anchored = [table(model, row) for row in rows]
    played = [
        episode(prompt_ids=row.prompt, answer_ids=row.answer, truncated=index == TRUNCATED)
        for index, row in enumerate(rows)
    ]
    gold = rows[:4], [top_k(each, K) for each in taught[:4]]
    trainer = DistillTrainer(backend, stage, teacher, lambda _: played, lambda _: gold, folder)
    shake(backend, 2)
    ours, loss = step_of(trainer, 0)

    reverse, anchor, forward = [], [], []
    for index, row in enumerate(rows):
        for position, s in enumerate(table(model, row)):
            t, r, token = taught[index][position], anchored[index][position], row.answer[position]
            if stage.loss == "sampled":
                ratio = (s[token] - s[token].detach()).exp()
                reverse.append(-(t[token] - s[token].detach()) * ratio)
                anchor.append(-(r[token] - s[token].detach()) * ratio)
            elif not (stage.drop_truncated and index == TRUNCATED):
                reverse.append((s.exp() * (s - t)).sum())
                anchor.append((s.exp() * (s - r)).sum())
            if index < 4:
                best = t.argsort(descending=True)[:K]
                t0, s0 = 1 - t[best].exp().sum(), 1 - s[best].exp().sum()
                forward.append((t[best].exp() * (t - s)[best]).sum() + t0 * (t0 / s0).log())
    reverse_kl, anchor_kl, gold_loss = (torch.stack(e).mean() for e in (reverse, anchor, forward))
    share = stage.gold_weight
    expected = (1 - share) * (reverse_kl + stage.anchor_weight * anchor_kl) + share * gold_loss
    logged = {"train/loss": expected.item(), "reverse_kl": reverse_kl.item()}
    logged |= {"tokens": len(reverse), "dropped_truncated": int(stage.drop_truncated)}
    logged |= {"gold_loss": gold_loss.item()} if share else {}
    found = {name: {**trainer.scalars, "train/loss": loss}[name] for name in logged}
    assert found == pytest.approx(logged, rel=1e-3, abs=rounding(model) / 2), (found, logged)
    return relative_error(ours, gradient_of(model, [expected]))
