"""The self-test's checks. Each would fail on a fault that training would not show."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from playtune.backends.base import Backend
from playtune.config.settings import GRPO, SFT
from playtune.games.loop import Decision
from playtune.games.types import Messages
from playtune.model.rows import Row
from playtune.self_test.runner import Check
from playtune.training.grpo import GameTrainer
from playtune.training.loss import Objective
from playtune.training.sft import WarmStartTrainer

LESSONS = {
    "Heads or tails?": "Tails, every time.",
    "Which of the two long roads leads to the sea?": "The left one.",
    "Rock?": "Paper, and then scissors after that.",
}
_GRADIENT_TOLERANCE = 0.1  # 16-bit kernels against fp32
_STEP_TOKENS = 4096  # as in a real step; a plain sum would overflow fp16 once it is scaled


def run_checks(backend: Backend, folder: Path) -> Iterator[Check]:
    chat = backend.chat
    rows = [Row(chat.prompt_ids(_ask(q)), chat.answer_ids(a)) for q, a in LESSONS.items()]
    losses: list[float] = []
    sft = SFT(steps=60, learning_rate=3e-3)
    WarmStartTrainer(
        backend, sft, [rows] * sft.steps, folder, lambda _, log: losses.append(log["train/loss"])
    ).take_steps()
    yield Check("SFT learns", losses[-1] < 0.1, f"loss {losses[0]:.2f} to {losses[-1]:.3f}")

    live, base = _recited(backend, None), _recited(backend, backend.base_weights)
    yield Check(
        "the sampler follows the live adapter",
        live == len(LESSONS) and base == 0,
        f"{live} of {len(LESSONS)} lessons recited with it, {base} without ({backend.description})",
    )

    # Answers to the wrong questions, so that there is a gradient, and prompts to share.
    wrong = [
        Row(row.prompt, rows[index - shift].answer, advantage)
        for index, row in enumerate(rows)
        for shift, advantage in ((1, 1.0), (2, -0.5))
    ]
    backend.save_adapter(folder / "adapter")
    gradient = _policy_gradient(backend, wrong, folder)
    backend.export(folder / "merged")
    plain = _plain_results(backend, [replace(row, advantage=0.0) for row in rows] + wrong, folder)
    error = float((gradient - plain["gradient"]).norm() / plain["gradient"].norm())
    yield Check("the GRPO gradient is right", error < _GRADIENT_TOLERANCE, f"{error:.1%} off")
    yield Check(
        "the merged model keeps the training",
        plain["merged_gap"] < 0.1 * plain["base_gap"],
        f"log-probabilities {plain['merged_gap']:.3f} from the adapter's; "
        f"the base model's are {plain['base_gap']:.3f} away",
    )


def _ask(question: str) -> Messages:
    return [{"role": "user", "content": question}]


def _recited(backend: Backend, weights: Any) -> int:
    with backend.player(0.0, weights) as player:
        turns = player.answer([Decision(_ask(question), 0) for question in LESSONS])
    return sum(
        turn is not None and turn.text == answer and not turn.truncated
        for turn, answer in zip(turns, LESSONS.values(), strict=True)
    )


def _policy_gradient(backend: Backend, rows: list[Row], folder: Path) -> torch.Tensor:
    def no_rollouts(_: int) -> Any:
        raise AssertionError("this trainer takes no step")

    stage = GRPO(name="self_test", rewards=["none"])
    trainer = GameTrainer(backend, stage, no_rollouts, folder, lambda *_: None)
    backend.train_mode()
    backend.model.zero_grad()
    # Through the accelerator and back, since in fp16 it scales the loss.
    for part in trainer.scorer.parts(Objective(stage, _STEP_TOKENS), rows):
        trainer.accelerator.backward(part.loss)
    scaler = trainer.accelerator.scaler
    named = sorted(backend.model.named_parameters(), key=lambda item: item[0])
    gradient = torch.cat([each.grad.flatten() for _, each in named if each.requires_grad])
    return gradient.float().cpu() * _STEP_TOKENS / float(scaler.get_scale() if scaler else 1)


def _plain_results(backend: Backend, rows: list[Row], folder: Path) -> Any:
    """From another process, since Unsloth patches the model classes in this one."""
    torch.save([(row.prompt, row.answer, row.advantage) for row in rows], folder / "rows.pt")
    script = Path(__file__).with_name("reference.py")
    subprocess.run([sys.executable, "-P", script, folder], check=True)
    return torch.load(folder / "plain.pt")
