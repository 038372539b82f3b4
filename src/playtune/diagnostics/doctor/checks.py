"""Doctor's checks on a loaded model. Each detects a fault that training would not reveal."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from playtune.checks.findings import Findings
from playtune.checks.trial import Trial
from playtune.config.settings import GRPO, SFT, Settings
from playtune.diagnostics.bench import ours, stock
from playtune.diagnostics.bench.results import BenchJob, compare
from playtune.diagnostics.bench.workloads import WORKLOADS, PromptGame
from playtune.diagnostics.doctor.reference import reference_logits
from playtune.diagnostics.doctor.results import Check
from playtune.diagnostics.doctor.runner import LESSONS, SPEEDS
from playtune.games.loading import load_guarded_game
from playtune.games.loop import Decision
from playtune.games.types import Messages
from playtune.models.backends.base import Backend
from playtune.models.backends.device import peak_memory, standby_cache
from playtune.models.samples import Completion, Ids, Request, Sample
from playtune.models.weights import Weights
from playtune.pipeline.export import export
from playtune.plan import Plan
from playtune.storage.checkpoints import State
from playtune.storage.directory import RunDirectory, Selection
from playtune.training.grpo import GameGRPOTrainer
from playtune.training.loss import Batch, mismatch_scalars
from playtune.training.sft import WarmStartTrainer
from playtune.training.trainer import Hooks
from playtune.utils.terminal import size

_GRADIENT_TOLERANCE = 0.1  # This allows for the error of 16-bit kernels against fp32.
_LARGEST_GAP = 0.1  # This is in nats per token.
# The loss is divided by this, as in a real step. A plain sum would overflow fp16 after loss
# scaling.
_STEP_TOKENS = 4096
# This is a fraction of the stock trainer's speed. So few steps cannot detect a smaller slowdown.
_SLOWEST = 0.9


@dataclass(frozen=True)
class ModelChecks:
    """The checks, one per public method. The model has a random adapter while a check runs."""

    backend: Backend
    settings: Settings
    folder: Path

    def run(self, name: str) -> Check:
        with self.backend.using(self._random_adapter()):
            check: Check = self.speed(SPEEDS[name]) if name in SPEEDS else getattr(self, name)()
        return check

    def load(self) -> Check:
        return Check(True, self.backend.description)

    def sft(self) -> Check:
        backend, chat, losses = self.backend, self.backend.chat, []
        samples = [Sample(chat.prompt_ids(_ask(q)), chat.answer_ids(a)) for q, a in LESSONS.items()]
        backend.restore(backend.base_weights)
        stage = SFT(steps=60, learning_rate=3e-3)
        WarmStartTrainer(
            backend,
            stage,
            [samples] * stage.steps,
            self.folder,
            Hooks(after_update=lambda _, log: losses.append(log["train/loss"])),
        ).take_steps()
        live, base = self._recited(None), self._recited(backend.base_weights)
        return Check(
            losses[-1] < 0.1 and live == len(LESSONS) and not base,
            f"the loss went from {losses[0]:.2f} to {losses[-1]:.3f}; the model recites {live} of "
            f"{len(LESSONS)} lessons, and the base model {base}",
        )

    def memory(self) -> Check:
        """Measure the peak memory with the longest prompts and answers, and no shared prefixes."""
        backend, settings = self.backend, self.settings
        sft, *_, grpo = settings.stages
        assert isinstance(sft, SFT) and isinstance(grpo, GRPO)
        longest = settings.max_answer_tokens
        prompts = self._texts(max(grpo.groups, sft.batch_size), settings.context - longest)
        findings, seconds = Findings(settings.checks, print), dict[str, float]()
        trial = Trial(backend, self.folder, findings)
        with _timed(seconds, "sft_seconds"):
            trial.sft_step(
                sft, [Sample(prompt, prompt[:longest]) for prompt in prompts[: sft.batch_size]]
            )
        with _timed(seconds, "grpo_seconds"):
            trial.grpo_step(grpo, prompts[0])
        with _timed(seconds, "rollout_seconds"):
            answers = self._sample(prompts[: grpo.groups] * grpo.group_size, longest)
        peak = peak_memory(backend.model.device)
        seen = (
            f"steps at a context of {settings.context} peak at {size(peak)}; {len(answers)} "
            f"answers of up to {longest} tokens take {seconds['rollout_seconds']:.1f} s"
        )
        warnings = [str(warning["message"]) for warning in findings.warnings]
        return Check(
            not warnings, "\n".join([seen, *warnings]), {"peak_gib": peak / 2**30, **seconds}
        )

    def gradients(self) -> Check:
        if self.backend.spec.backend == "cpu":
            return Check(None, "the CPU backend has only prefix trees")
        return self._gradients("plain")

    def prefix_trees(self) -> Check:
        return self._gradients("shared")

    def sampler_gap(self) -> Check:
        backend, prompts = self.backend, self._texts(4, 48) * 4
        answers = self._sample(prompts, 24)
        samples = [
            Sample(p, a.ids, sampler_logprobs=a.logprobs)
            for p, a in zip(prompts, answers, strict=True)
        ]
        trainer, sampled = (
            self._grpo_trainer(),
            torch.tensor([v for a in answers for v in a.logprobs]),
        )
        trained = torch.tensor(trainer.answer_logprobs(samples))
        with backend.using(backend.base_weights):
            from_base = float(
                (sampled - torch.tensor(trainer.answer_logprobs(samples))).abs().mean()
            )
        gap = float((sampled - trained).abs().mean())
        return Check(
            gap < min(_LARGEST_GAP, from_base / 2),
            f"the sampler differs from the trainer by {gap:.4f} nats per token, and from the base "
            f"model by {from_base:.2f}",
            {"gap": gap, "gap_from_base": from_base, **mismatch_scalars(samples, [trained])},
        )

    def sleep_and_wake(self) -> Check:
        engine = getattr(self.backend.model, "vllm_engine", None)
        if not engine or not engine.llm_engine.vllm_config.model_config.enable_sleep_mode:
            return Check(None, "there is no vLLM engine in standby mode")
        prompts, seconds = self._texts(1, 15), dict[str, float]()
        before = self._sample(prompts, 8)
        with _timed(seconds, "cycle_seconds"), self.backend.sampling():
            was_awake, awake = not engine.llm_engine.is_sleeping(), torch.cuda.mem_get_info()[0]
        is_asleep, freed = engine.llm_engine.is_sleeping(), torch.cuda.mem_get_info()[0] - awake
        is_same = self._sample(prompts, 8)[0].ids == before[0].ids
        return Check(
            was_awake and is_asleep and is_same and freed >= standby_cache() / 2,
            f"sleep frees {size(freed)} of a cache of {size(standby_cache())}, and waking and "
            f"sleeping take {seconds['cycle_seconds']:.2f} s; the answer afterwards is "
            + ("the same" if is_same else "different"),
            {"freed_gib": freed / 2**30, "cache_gib": standby_cache() / 2**30, **seconds},
        )

    def export(self) -> Check:
        backend, findings = self.backend, Findings(self.settings.checks, print)
        game = load_guarded_game(PromptGame(prompts=list(map(_ask, LESSONS))), {}, timeout=0)
        plan = Plan(self.settings, game, [])
        (self.folder / "export").mkdir(exist_ok=True)
        with RunDirectory(self.folder / "export") as directory:
            distances = export(
                backend, plan, State(backend.snapshot()), directory, findings, Selection()
            )["distances"]
        if findings.warnings:
            return Check(False, str(findings.warnings[0]["message"]))
        return Check(
            distances["base"] > 0,
            "the reloaded export's predictions differ from the adapter's by "
            f"{distances['merged']:.2g}, and the base model's differ by {distances['base']:.2g}",
            distances,
        )

    def speed(self, name: str) -> Check:
        """Run one round of `bench`, with both trainers on one engine, and include its figures."""
        backend, workload = self.backend, WORKLOADS[name]
        settings = self.settings.model_copy(update={"max_answer_tokens": workload.answer_tokens})
        job, loaded = (
            BenchJob(settings, workload, self.folder),
            (backend.model, backend.chat.tokenizer),
        )
        with backend.using(backend.snapshot()), patch.object(backend, "spec", settings):
            measured = ours.measure(job, backend)
        how = stock.fastest_settings(job, loaded)
        peer = stock.measure(job, how, loaded)
        if measured.tokens_generated != peer.tokens_generated:
            return Check(False, "the two trainers generated different numbers of tokens")
        comparison = compare(workload, [measured], [peer], how)
        seconds = {
            f"{n}_seconds": comparison[n]["seconds"]["median"] for n in ("playtune", "stock")
        }
        return Check(
            comparison["speedup"] > _SLOWEST,
            f"a step of the {name} workload takes {seconds['playtune_seconds']:.2f} s, which is "
            f"{comparison['speedup']:.2f} times the stock trainer's speed",
            comparison | seconds,
        )

    def _gradients(self, way: str) -> Check:
        backend, model = self.backend, self.backend.model
        if model.config.model_type != "qwen3":
            return Check(None, "the reference implementation supports only Qwen3")
        first, second, more, *answers = self._texts(9, 12)
        prompts = [first, first, first + more, first + more, second[:5], second[:5]]
        samples = [
            Sample(prompt, answer[: 3 + index], advantage=1.0 if index % 2 else -0.5)
            for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
        ]
        sft, errors = SFT(steps=1), dict[str, float]()
        for stage, build, stage_samples in (
            (
                sft,
                lambda: WarmStartTrainer(backend, sft, [], self.folder),
                [replace(sample, advantage=1.0) for sample in samples],
            ),
            (self._grpo, self._grpo_trainer, samples),
        ):
            trainer = build()
            backend.train_mode()
            for sample in stage_samples:
                logits = reference_logits(model, sample.inputs)[len(sample.prompt) - 1 :]
                chosen = logits.log_softmax(dim=-1)[range(len(sample.answer)), sample.answer]
                (-sample.advantage * chosen.sum() / _STEP_TOKENS).backward()
            expected = self._take_gradient()
            # In fp16 the accelerator scales the loss, so the gradient is unscaled below.
            scaler = trainer.accelerator.scaler
            trainer.scorer = getattr(trainer.scorer, way, trainer.scorer)
            if way == "shared":
                trainer.unsloth_loss = None
            with torch._dynamo.config.patch(suppress_errors=False):
                for loss in trainer.batch_losses(Batch(stage_samples, _STEP_TOKENS)):
                    trainer.accelerator.backward(loss)
            actual = self._take_gradient() / (scaler.get_scale() if scaler else 1)
            errors[stage.kind] = float((actual - expected).norm() / expected.norm())
        return Check(
            all(error < _GRADIENT_TOLERANCE for error in errors.values()),
            "the gradient differs from the fp32 reference by {sft:.2%} in SFT and {grpo:.2%} in "
            "GRPO".format(**errors),
            errors,
        )

    def _take_gradient(self) -> torch.Tensor:
        gradients: list[Any] = [weight.grad for weight in self.backend.live.values()]
        self.backend.model.zero_grad()
        return torch.cat([gradient.flatten() for gradient in gradients])

    @property
    def _grpo(self) -> GRPO:
        return GRPO(name="self_test", rewards=["none"])

    def _grpo_trainer(self) -> GameGRPOTrainer:
        def no_rollouts(_: int) -> Any:
            raise AssertionError("this trainer takes no step")

        return GameGRPOTrainer(self.backend, self._grpo, no_rollouts, self.folder)

    def _random_adapter(self) -> Weights:
        """Return random weights that clearly change the predictions.

        A deeper model needs a smaller change in each layer.
        """
        generator = torch.Generator().manual_seed(0)
        scale = 0.07 / self.backend.model.config.num_hidden_layers**0.5
        return {
            name: scale * torch.randn(weight.shape, generator=generator)
            if "lora_B" in name
            else weight
            for name, weight in self.backend.base_weights.items()
        }

    def _texts(self, count: int, length: int) -> list[Ids]:
        tokenizer, rng = self.backend.chat.tokenizer, random.Random(0)
        plain = sorted(set(range(len(tokenizer))) - tokenizer.added_tokens_decoder.keys())
        return [tuple(rng.choices(plain, k=length)) for _ in range(count)]

    def _sample(self, prompts: Sequence[Ids], max_tokens: int) -> list[Completion]:
        with self.backend.player(1.0, max_tokens=max_tokens) as player:
            return player.sample([Request(prompt, seed) for seed, prompt in enumerate(prompts)])

    def _recited(self, weights: Weights | None) -> int:
        with self.backend.player(0.0, weights) as player:
            turns = player.answer([Decision(_ask(question), 0) for question in LESSONS])
        return sum(
            turn is not None and turn.text == answer and not turn.truncated
            for turn, answer in zip(turns, LESSONS.values(), strict=True)
        )


def _ask(question: str) -> Messages:
    return [{"role": "user", "content": question}]


@contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - began
