"""The watchdog, which checks every training step and saves its state in each checkpoint.

The checks on groups of rollouts are in groups.py.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from playtune.checks.findings import Findings, sample_answer
from playtune.checks.groups import GroupWatch
from playtune.config.settings import Distill
from playtune.distillation.answers import turns_of
from playtune.evaluation.trends import from_to, trend
from playtune.games.types import Episode
from playtune.models.backends.device import memory_in_use, memory_left
from playtune.training.rollout import Rollout
from playtune.training.trainer import Scalars
from playtune.utils.repetition import is_looping
from playtune.utils.terminal import size

_IDLE_STEPS = 3
_SKIPPED_STEPS = 20  # fp16 halves its loss scale at each skipped step, starting from 2^16.
_LARGE_MOVE = 0.5
_KL_JUMP, _LARGE_KL = 10, 1.0
_LOWEST_ESS, _LARGEST_MISMATCH = 0.5, 0.1
_MEMORY_BLOCK = 8
_SLIGHT_RISE = 0.01  # This is a fraction of the free memory.
_MOST_STEPS = 200
# These are t statistics of a slope. The trend is tested at every step, so a rise must be very
# clear.
_RISING, _FLAT = 5.0, 1.0
_WINDOW = 32  # A student's answers are checked once there are this many new ones.
_MOSTLY, _MANY = 0.9, 0.25
_NO_DISTANCE = 1e-6
NOTHING_TO_LEARN = (
    "The student already equals its teacher, so there is nothing to learn. "
    "Check --teacher, --model and --adapter."
)


class Watchdog:
    def __init__(self, findings: Findings, model: Any, state: Mapping[str, Any]) -> None:
        self.groups = GroupWatch(findings, state.get("groups", {}))
        self.students = StudentWatch(findings, state.get("students", {}))
        self.trends = TrendWatch(findings, state.get("trends", {}))
        self.updates = UpdateWatch(findings, model, state.get("updates", {}))

    def state_dict(self) -> dict[str, Any]:
        return {name: watch.state_dict() for name, watch in vars(self).items()}


@dataclass
class _Tally:
    idle: int = 0
    skipped: int = 0
    kl: float | None = None


class UpdateWatch:
    """Checks that updates move the adapter, stay finite and stable, and do not leak memory."""

    def __init__(self, findings: Findings, model: Any, state: dict[str, Any]) -> None:
        self._findings, self._model, self._tally = findings, model, _Tally(**state)
        self._memory: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._tally)

    def accepts_gradient(self, step: int, optimizer: Any) -> bool:
        """Return whether the gradient is finite.

        Call this before the update, so that a bad gradient cannot reach the weights or the
        optimizer.
        """
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if math.isfinite(torch.nn.utils.get_total_norm(gradients)):
            return True
        self._findings.report(
            "non_finite",
            f"The gradient is not finite at step {step}, and was not applied. "
            "Lower the learning rate.",
        )
        return False

    def begin_stage(self) -> None:
        """Forget the memory use so far, since a new stage may need more without any leak."""
        self._memory = []

    def watch(self, step: int, scalars: Scalars, steps_left: int) -> None:
        self._watch_progress(step, scalars)
        self._watch_divergence(step, scalars)
        ess, gap = scalars.get("train/mismatch/ess", 1), scalars.get("train/mismatch/k3_kl", 0)
        if ess < _LOWEST_ESS or gap > _LARGEST_MISMATCH:
            self._findings.warn(
                "sampler",
                f"The sampler has drifted from the policy at step {step}. The KL between them is "
                f"{gap:.2f}, and the effective sample size is {ess:.0%} of the batch. Run doctor. "
                "On a GPU, try --set sampler=model.",
            )
        self._watch_memory(step, steps_left)

    def _watch_progress(self, step: int, scalars: Scalars) -> None:
        tally = self._tally
        tally.skipped = 0 if scalars["train/accepted"] else tally.skipped + 1
        if tally.skipped >= _SKIPPED_STEPS:
            self._findings.report(
                "non_finite",
                f"The gradient was not finite in {tally.skipped} steps in a row. Lower the "
                "learning rate, or use a GPU that supports bf16.",
            )
        should_move = scalars["learning_rate"] and scalars.get("rollout/useful_rows", 1)
        if should_move and scalars["train/accepted"]:
            has_moved = scalars["grad_norm"] and scalars["train/update_norm"]
            tally.idle = 0 if has_moved else tally.idle + 1
        if tally.idle >= _IDLE_STEPS:
            self._findings.report(
                "no_update",
                f"The {tally.idle} steps up to step {step} did not train the adapter, although "
                f"they had a learning signal. The gradient norm is {scalars['grad_norm']:g} and "
                f"the update norm is {scalars['train/update_norm']:g}. Check learning_rate, then "
                "run doctor.",
            )

    def _watch_divergence(self, step: int, scalars: Scalars) -> None:
        norm, moved = scalars["train/adapter_norm"], scalars["train/update_norm"]
        kl, last_kl = scalars.get("train/kl"), self._tally.kl
        self._tally.kl = kl
        if moved > _LARGE_MOVE * norm:
            jump = f"adapter jumped by {moved:.3g}, to a norm of {norm:.3g},"
        elif kl is not None and last_kl is not None and kl > max(_LARGE_KL, _KL_JUMP * last_kl):
            jump = f"KL to the reference jumped from {last_kl:.3g} to {kl:.3g}"
        else:
            return
        self._findings.report("divergence", f"The {jump} at step {step}. Lower the learning rate.")

    def _watch_memory(self, step: int, steps_left: int) -> None:
        """Warn if a memory leak will use up the free memory before training ends.

        A leak raises the minimum memory use in each block of steps. A cache that fills up raises it
        only once.
        """
        device, block = self._model.device, _MEMORY_BLOCK
        self._memory = [*self._memory[1 - 3 * block :], memory_in_use(device)]
        if len(self._memory) < 3 * block:
            return
        low, middle, high = (min(self._memory[i * block : (i + 1) * block]) for i in range(3))
        rise, left = min(middle - low, high - middle), memory_left(device)
        if rise > _SLIGHT_RISE * left and (steps_until_full := left * block // rise) < steps_left:
            self._findings.warn(
                "memory",
                f"Memory grows by {size(rise / block)} a step, and will run out near step "
                f"{step + steps_until_full}. Look for a game or a reward that keeps references to "
                "its inputs. Restarting with --resume frees the memory.",
            )


class TrendWatch:
    """Checks for a reward that rises while the game's score does not."""

    def __init__(self, findings: Findings, state: dict[str, Any]) -> None:
        self._findings = findings
        self._scores: list[float] = state.get("scores", [])
        self._rewards: dict[str, list[float]] = state.get("rewards", {})

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self._scores, "rewards": self._rewards}

    def watch(self, rollout: Rollout, best_score: float | None) -> None:
        if not rollout.number:
            self._scores, self._rewards = [], {}
        if rollout.episodes[0].opponent:  # In self-play, the score is expected to stay constant.
            return
        scores = np.array([episode.score for episode in rollout.episodes])
        self._scores = _appended(self._scores, scores.mean())
        self._rewards = self._rewards | {
            name: _appended(self._rewards.get(name, []), float(np.nanmean(table)))
            for name, table in rollout.rewards.items()
            if not np.isnan(table).all()
        }
        is_solved = best_score is not None and np.mean(scores >= best_score) > 0.9
        if is_solved or trend(self._scores) > _FLAT:
            return
        for name, means in self._rewards.items():
            if trend(means) > _RISING and name in rollout.rewards:
                earned = np.nan_to_num(rollout.rewards[name].ravel(), nan=-np.inf)
                example = rollout.episodes[np.lexsort((scores, -earned))[0]]
                self._findings.report(
                    "flat_score",
                    f"The reward {name} rose {from_to(means)}, and the game's score went "
                    f"{from_to(self._scores)}. Check that the game and {name} parse answers in the "
                    f"same way. The answer below earned {earned.max():+.3f} and scored "
                    f"{example.score:+.3f}.\n{sample_answer(example)}",
                )


def _appended(means: list[float], latest: float) -> list[float]:
    return [*means[1 - _MOST_STEPS :], float(latest)]


class StudentWatch:
    """Checks whether a student's answers in distillation loop, or are cut off and dropped."""

    def __init__(self, findings: Findings, state: dict[str, int]) -> None:
        self._findings, self._seen = findings, dict(state)

    def state_dict(self) -> dict[str, int]:
        return dict(self._seen)

    def watch_answers(self, stage: Distill, step: int, episodes: Sequence[Episode]) -> None:
        turns = turns_of(episodes)
        loops = [turn for turn in turns if is_looping(turn.answer_ids)]
        counts = {
            "answers": len(turns),
            "loops": len(loops),
            "dropped": stage.drop_truncated * sum(turn.truncated for turn in turns),
        }
        tally = self._seen = {name: self._seen.get(name, 0) + new for name, new in counts.items()}
        if tally["answers"] < _WINDOW:
            return
        self._seen, example = {}, f"\nOne answer: {loops[0].text!r:.500}" if loops else ""
        if tally["loops"] > _MANY * tally["answers"]:
            self._findings.report(
                "looping",
                f"{tally['loops']} of the last {tally['answers']} answers loop. A teacher also "
                "predicts that a loop continues, so reverse_kl can fall while the student gets "
                f"worse. Raise gold_weight, or lower the learning rate.{example}",
            )
        if tally["dropped"] > _MANY * tally["answers"]:
            is_dead = tally["dropped"] > _MOSTLY * tally["answers"] and not stage.gold_weight_at(
                step
            )
            (self._findings.report if is_dead else self._findings.warn)(
                "truncation",
                f"{tally['dropped']} of the last {tally['answers']} answers hit the cap and were "
                "dropped. Raise max_answer_tokens, or pass --set distill.drop_truncated=false.",
            )

    def watch_first_step(self, scalars: Scalars) -> None:
        """Report a student that already equals its teacher.

        Adam would scale the rounding errors up to full-sized updates, which would look like
        learning.
        """
        distances = [scalars[name] for name in ("reverse_kl", "gold_loss") if name in scalars]
        if distances and max(map(abs, distances)) < _NO_DISTANCE:
            self._findings.report("no_update", NOTHING_TO_LEARN)
