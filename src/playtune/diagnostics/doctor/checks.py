"""The checks on a loaded model. Each would fail on a fault that training would not show."""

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

_GRADIENT_TOLERANCE = 0.1  # 16-bit kernels against fp32
_LARGEST_GAP = 0.1  # nats a token
_STEP_TOKENS = 4096  # as in a real step; a plain sum would overflow fp16 once it is scaled
_SLOWEST = 0.9  # of the stock trainer's speed; so few steps cannot tell less


@dataclass(frozen=True)
class ModelChecks:
    """Each public method is a check. The model has a random adapter while it runs."""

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
        """Prompts and answers of the longest lengths, and prompts that share nothing."""
        backend, settings = self.backend, self.settings
        sft, *_, grpo = settings.stages
        assert isinstance(sft, SFT) and isinstance(grpo, GRPO)
        longest = settings.max_answer_tokens
        prompts = self._texts(max(grpo.groups, sft.batch_size), settings.context - longest)
        findings, seconds = Findings(settings.checks, print), dict[str, float]()
        trial = Trial(backend, self.folder, findings)
        with _timed(seconds, "sft_seconds"):
            trial.sft_step(
                sft, [Sample(each, each[:longest]) for each in prompts[: sft.batch_size]]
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
        said = [str(each["message"]) for each in findings.warnings]
        return Check(not said, "\n".join([seen, *said]), {"peak_gib": peak / 2**30, **seconds})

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
            f"the sampler is {gap:.4f} nats a token from the trainer, and {from_base:.2f} from the "
            "base model",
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
            + ("the same" if is_same else "another"),
            {"freed_gib": freed / 2**30, "cache_gib": standby_cache() / 2**30, **seconds},
        )

    def export(self) -> Check:
        backend, findings = self.backend, Findings(self.settings.checks, print)
        game = load_guarded_game(PromptGame(prompts=list(map(_ask, LESSONS))), {}, timeout=0)
        plan = Plan(self.settings, game, [])
        (self.folder / "export").mkdir(exist_ok=True)
        with RunDirectory(self.folder / "export") as directory:
            found = export(
                backend, plan, State(backend.snapshot()), directory, findings, Selection()
            )["distances"]
        if findings.warnings:
            return Check(False, str(findings.warnings[0]["message"]))
        return Check(
            found["base"] > 0,
            f"reloaded, its predictions are {found['merged']:.2g} from the adapter's, and the base "
            f"model's {found['base']:.2g}",
            found,
        )

    def speed(self, name: str) -> Check:
        """As `bench`, but one round, on one engine. The figures hold `bench`'s own."""
        backend, workload = self.backend, WORKLOADS[name]
        settings = self.settings.model_copy(update={"max_answer_tokens": workload.answer_tokens})
        job, loaded = (
            BenchJob(settings, workload, self.folder),
            (backend.model, backend.chat.tokenizer),
        )
        with backend.using(backend.snapshot()), patch.object(backend, "spec", settings):
            own = ours.measure(job, backend)
        how = stock.fastest_settings(job, loaded)
        peer = stock.measure(job, how, loaded)
        if own.tokens_generated != peer.tokens_generated:
            return Check(False, "the two trainers generated different numbers of tokens")
        found = compare(workload, [own], [peer], how)
        seconds = {f"{n}_seconds": found[n]["seconds"]["median"] for n in ("playtune", "stock")}
        return Check(
            found["speedup"] > _SLOWEST,
            f"a step of the {name} workload takes {seconds['playtune_seconds']:.2f} s, which is "
            f"{found['speedup']:.2f} times the stock trainer's speed",
            found | seconds,
        )

    def _gradients(self, way: str) -> Check:
        backend, model = self.backend, self.backend.model
        if model.config.model_type != "qwen3":
            return Check(None, "the reference is a Qwen3")
        first, second, more, *answers = self._texts(9, 12)
        prompts = [first, first, first + more, first + more, second[:5], second[:5]]
        samples = [
            Sample(prompt, answer[: 3 + index], advantage=1.0 if index % 2 else -0.5)
            for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
        ]
        sft, errors = SFT(steps=1), dict[str, float]()
        for stage, build, own in (
            (
                sft,
                lambda: WarmStartTrainer(backend, sft, [], self.folder),
                [replace(r, advantage=1.0) for r in samples],
            ),
            (self._grpo, self._grpo_trainer, samples),
        ):
            trainer = build()
            backend.train_mode()
            for sample in own:
                logits = reference_logits(model, sample.inputs)[len(sample.prompt) - 1 :]
                chosen = logits.log_softmax(dim=-1)[range(len(sample.answer)), sample.answer]
                (-sample.advantage * chosen.sum() / _STEP_TOKENS).backward()
            expected = self._take_gradient()
            # Through the accelerator and back, since in fp16 it scales the loss.
            scaler = trainer.accelerator.scaler
            trainer.scorer = getattr(trainer.scorer, way, trainer.scorer)
            if way == "shared":
                trainer.unsloth_loss = None
            with torch._dynamo.config.patch(suppress_errors=False):
                for loss in trainer.batch_losses(Batch(own, _STEP_TOKENS)):
                    trainer.accelerator.backward(loss)
            found = self._take_gradient() / (scaler.get_scale() if scaler else 1)
            errors[stage.kind] = float((found - expected).norm() / expected.norm())
        return Check(
            all(each < _GRADIENT_TOLERANCE for each in errors.values()),
            "SFT's gradient is {sft:.2%} from the one in fp32, and GRPO's {grpo:.2%}".format(
                **errors
            ),
            errors,
        )

    def _take_gradient(self) -> torch.Tensor:
        found: list[Any] = [each.grad for each in self.backend.live.values()]
        self.backend.model.zero_grad()
        return torch.cat([each.flatten() for each in found])

    @property
    def _grpo(self) -> GRPO:
        return GRPO(name="self_test", rewards=["none"])

    def _grpo_trainer(self) -> GameGRPOTrainer:
        def no_rollouts(_: int) -> Any:
            raise AssertionError("this trainer takes no step")

        return GameGRPOTrainer(self.backend, self._grpo, no_rollouts, self.folder)

    def _random_adapter(self) -> Weights:
        """It changes predictions clearly. A deep model needs less of a change in each layer."""
        generator = torch.Generator().manual_seed(0)
        scale = 0.07 / self.backend.model.config.num_hidden_layers**0.5
        return {
            name: scale * torch.randn(each.shape, generator=generator) if "lora_B" in name else each
            for name, each in self.backend.base_weights.items()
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
