"""The checks before the first training step. Those that need no model weights run first."""

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from playtune.checks.disk import check_disk
from playtune.checks.findings import Findings
from playtune.checks.probes import (
    Probed,
    check_reasoning,
    check_warm_start,
    probe_evaluation,
    probe_stage,
    probe_traces,
)
from playtune.checks.reach import check_reach
from playtune.checks.template import check_template
from playtune.checks.trial import Trial
from playtune.config.adapters import with_adapter
from playtune.config.settings import GRPO, SFT, Distill, Settings
from playtune.data.batches import batches, trace_samples, with_loss_marked
from playtune.distillation.gold import GoldStore, require_source, source_of
from playtune.distillation.teachers import Teachers, check_pair
from playtune.games.conformance import check_conformance
from playtune.games.tools import described_in
from playtune.games.types import Game, Messages, Split
from playtune.models.backends.base import Backend
from playtune.models.backends.device import peak_memory
from playtune.models.chat import Chat
from playtune.models.choosing import choice_ids
from playtune.models.published import load_chat, prompts_alike
from playtune.models.samples import Ids, Sample
from playtune.plan import Plan, PlannedStage
from playtune.storage.directory import RunDirectory
from playtune.utils.errors import (
    MEMORY_ADVICE,
    ConfigError,
    FaultInUserCode,
    TrainingStopped,
    is_out_of_memory,
)
from playtune.utils.terminal import size

_TRAINING_MATCHES, _FEW = 64, 8
MOST_MATCHES = 1024


class Preflight:
    """Runs the checks without changing the run: it uses its own seeds and restores the adapter."""

    def __init__(
        self, plan: Plan, settings: Settings, directory: RunDirectory, findings: Findings
    ) -> None:
        self._plan, self._settings, self._findings = plan, settings, findings
        self._directory = directory
        self._stages = [planned for planned in plan.stages if planned.stage.steps]
        self._prompts: dict[str, list[Ids]] = {}
        self._batches: dict[str, list[list[Sample]]] = {}
        self.model_revision: str | None = None
        self.probed: dict[str, Probed] = {}

    def without_weights(self, shows_a_trace: bool = False, is_resumed: bool = False) -> None:
        settings, game = self._settings, self._plan.game
        chat, config = load_chat(settings)
        self._introduce_template(chat)
        self.model_revision = getattr(config, "_commit_hash", None)
        for distill in settings.distillations:
            check_pair(settings, distill)
            if distill.gold and distill.gold_weight:
                store = GoldStore(Path(distill.gold), chat, settings.context)
                played = next(
                    planned.game
                    for planned in self._plan.stages
                    if planned.stage.name == distill.name
                )
                if not is_resumed:  # A resumed run keeps the gold store that it began with.
                    require_source(Path(distill.gold), source_of(settings, distill, played), played)
                self._ok(f"{distill.gold} holds {len(store):,} gold trajectories, of {store.game}")
        members = game.members.values()
        # Check the longest rows here, so that none fails in the middle of training.
        longest_rows = _fitting(game.longest_prompts(), chat, settings)
        if any(described_in(messages) for messages in self._plan.sample_conversations(_FEW)):
            how = "the chat template" if chat.knows_tools else "a plain-text convention"
            self._ok(f"tools are described, and called, through {how}")
        prompts = opening_prompts(game, "validation", settings.validation_games, chat, settings)
        if settings.final_evaluation:
            count = settings.games_in("final")
            finals = [opening_prompts(member, "final", count, chat, settings) for member in members]
            prompts += [prompt for member_prompts in finals for prompt in member_prompts]
        for planned in self._stages:
            stage = planned.stage
            self._findings.stage = stage.name
            is_first = planned is self._stages[0]
            check_warm_start(planned, settings.adapter if is_first else None, self._findings)
            if chat.thinking:
                check_reasoning(planned, self._findings)
            self._findings.stage = None
            if isinstance(stage, SFT):
                self._batches[stage.name] = batches(stage, planned.traces, chat, settings.context)
                if shows_a_trace:
                    self._show_trace(planned, chat)
            else:
                count = max(_TRAINING_MATCHES, stage.groups)
                train_prompts = opening_prompts(planned.game, "train", count, chat, settings)
                self._prompts[stage.name] = [*train_prompts, *longest_rows]
                prompts += train_prompts
                if isinstance(stage, GRPO) and stage.legal_moves != "off":
                    _check_choices(planned.game, chat, settings)
        longest = max(map(len, [*prompts, *longest_rows]), default=0)
        check_positions(config, longest + settings.max_answer_tokens, settings)
        self._ok(
            f"prompts of up to {longest} tokens and answers of {settings.max_answer_tokens} fit "
            f"the context of {settings.context}"
        )
        check_disk(config, settings, game.seats, self._directory.path, self._findings)
        if self._findings.wants("probes"):
            try:
                for member in members:
                    probe_evaluation(member)
                for planned in self._stages:
                    self._findings.stage = planned.stage.name
                    self.probed[planned.stage.name] = probe_stage(planned, chat, self._findings)
                    self._check_growth(planned, chat)
                    if getattr(planned.stage, "traces", None) and game.seats == 1:
                        probe_traces(planned.game, planned.traces, chat, self._findings)
            except FaultInUserCode as fault:
                self._findings.report(
                    "probes", f"{fault}\nThat was a trial answer, not the model's."
                )
            else:
                self._ok(
                    "the game and the rewards handle trial answers, such as empty ones and junk"
                )
            self._findings.stage = None
        if self._findings.wants("conformance"):
            try:
                for member in members:
                    list(check_conformance(member))
            except FaultInUserCode as fault:
                self._findings.report("conformance", str(fault))
            else:
                self._ok("matches end, and repeat for the same seed and moves")
        if self._stages and settings.final_evaluation and self._findings.wants("verdict"):
            check_reach(self._plan, self._findings, has_begun=is_resumed)

    def _introduce_template(self, chat: Chat) -> None:
        settings = self._settings
        if not chat.is_models_own and settings.chat_template:
            self._ok("the chat template comes from the settings or the adapter, not from the model")
        elif not chat.is_models_own:
            self._ok("the model has no chat template, so playtune's plain template is used")
        if chat.thinking and not settings.thinking:
            why = "opens <think>" if chat.opens_thinking else "is from a run with thinking"
            self._ok(f"thinking is on, since the chat template {why}")
        if settings.frozen and not prompts_alike(settings, with_adapter(settings, settings.frozen)):
            raise ConfigError(
                f"{settings.frozen} was trained with a different chat template from this run's, "
                "and both models must share one. Pass its folder to --set chat_template too."
            )

    def _show_trace(self, planned: PlannedStage, chat: Chat) -> None:
        trace = planned.traces[0]
        text = with_loss_marked(trace_samples(trace, chat, self._settings.context), chat)
        self._directory.say(
            f"\n  This is how {planned.stage.name} sees {trace.origin}. Only the tokens between "
            f"[[ and ]] get loss.\n\n{textwrap.indent(text, '  | ', lambda _: True)}\n"
        )

    def _check_growth(self, planned: PlannedStage, chat: Chat) -> None:
        conversations = self.probed[planned.stage.name].conversations
        longest = max(
            (len(chat.prompt_ids(prompts[-1])) for prompts in conversations if prompts), default=0
        )
        if (needed := longest + self._settings.max_answer_tokens) > self._settings.context:
            self._findings.report(
                "outgrown",
                f"A trial match grew to {needed} tokens, and context is {self._settings.context}. "
                "Such matches will be ended early. Raise context, or shorten the game.",
            )

    def with_weights(self, backend: Backend, teachers: Teachers) -> None:
        findings = self._findings
        if self._settings.export:
            backend.export_source()  # Fail here, not after training, if it is missing.
        if findings.wants("template"):
            with self._passing("prompts and end tokens follow the chat template"):
                check_template(backend, list(self._conversations()), findings, bool(self._batches))
        if self._stages and not any(weight.requires_grad for weight in backend.model.parameters()):
            raise TrainingStopped(
                "The adapter is frozen: none of its weights can be trained. Run doctor."
            )
        if not self._stages or not findings.wants("memory", "no_update", "sampler"):
            return
        try:
            self._try_steps(backend, teachers, Trial(backend, self._directory.scratch, findings))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            backend.model.zero_grad()
            findings.report(
                "memory", f"A trial step at the longest lengths ran out of memory. {MEMORY_ADVICE}"
            )
        else:
            self._directory.say(f"  Peak memory {size(peak_memory(backend.model.device))}.")

    def _conversations(self) -> Iterator[Messages]:
        """Yield every kind of prompt in the run: first turns, later turns and SFT traces."""
        for game in (self._plan.game, *(planned.game for planned in self._stages)):
            for member in game.members.values():
                yield from member.openings("train", _FEW)
        for probed in self.probed.values():
            yield from (prompts[-1] for prompts in probed.conversations if prompts)
        for trace in (trace for planned in self._stages for trace in planned.traces):
            if not isinstance(trace.content, str):
                answers = [
                    n for n, message in enumerate(trace.content) if message["role"] == "assistant"
                ]
                yield trace.content[: answers[-1]]

    def _try_steps(self, backend: Backend, teachers: Teachers, trial: Trial) -> None:
        last: GRPO | Distill | None = None
        with self._passing("a trial step at the longest lengths trains the adapter"):
            if sft := [planned.stage for planned in self._stages if isinstance(planned.stage, SFT)]:
                stage = max(
                    sft, key=lambda candidate: max(map(_longest, self._batches[candidate.name]))
                )
                trial.sft_step(stage, max(self._batches[stage.name], key=_longest))
            for kind in ("distill", "grpo"):
                if same_kind := [planned for planned in self._stages if planned.stage.kind == kind]:
                    planned = max(
                        same_kind,
                        key=lambda candidate: len(self._longest_prompt(backend, candidate)),
                    )
                    prompt = self._longest_prompt(backend, planned)
                    if isinstance(planned.stage, Distill):
                        trial.distill_step(last := planned.stage, teachers[last.name], prompt)
                    elif isinstance(planned.stage, GRPO):
                        trial.grpo_step(last := planned.stage, prompt)
        if last:
            prompts = self._prompts[last.name][: last.groups]
            with self._passing("the sampler follows a changed adapter"):
                trial.sampler(last, [prompt for prompt in prompts for _ in range(last.group_size)])

    def _longest_prompt(self, backend: Backend, planned: PlannedStage) -> Ids:
        name, room = planned.stage.name, self._settings.context - self._settings.max_answer_tokens
        conversations = self.probed.get(name, Probed()).conversations
        later = [
            backend.chat.prompt_ids(prompts[-1])[:room] for prompts in conversations if prompts
        ]
        return max([*self._prompts[name], *later], key=len)

    @contextmanager
    def _passing(self, what: str) -> Iterator[None]:
        before = self._findings.count
        yield
        if self._findings.count == before:
            self._ok(what)

    def _ok(self, what: str) -> None:
        self._directory.say(f"  ok  {what}")


def _check_choices(game: Game, chat: Chat, settings: Settings) -> None:
    offers = (game.match("train", seed).begin().choices.values() for seed in range(_FEW))
    for text in dict.fromkeys(text for by_seat in offers for texts in by_seat for text in texts):
        choice_ids(chat, text, settings.max_answer_tokens)


def _longest(samples: list[Sample]) -> int:
    return max(len(sample.ids) for sample in samples)


def opening_prompts(
    game: Game, split: Split, count: int, chat: Chat, settings: Settings
) -> list[Ids]:
    prompts = (
        (f"{split} match {seed}", messages)
        for seed in range(min(count, MOST_MATCHES))
        for messages in game.match(split, seed).begin().observations.values()
    )
    return _fitting(prompts, chat, settings)


def _fitting(prompts: Iterable[tuple[str, Messages]], chat: Chat, settings: Settings) -> list[Ids]:
    """Render prompts, each given with its origin. Refuse them if the longest does not fit."""
    rendered = [(origin, _rendered(origin, messages, chat)) for origin, messages in prompts]
    origin, longest = max(rendered, key=lambda pair: len(pair[1]), default=("", ()))
    if rendered and (needed := len(longest) + settings.max_answer_tokens) > settings.context:
        raise ConfigError(
            f"The prompt of {origin} needs {len(longest)} + {settings.max_answer_tokens} tokens "
            f"with its answer, and context is {settings.context}. Pass --set context={needed} or "
            "more, or lower max_answer_tokens."
        )
    return [prompt for _, prompt in rendered]


def _rendered(origin: str, messages: Messages, chat: Chat) -> Ids:
    if any(chat.is_rendered(message["content"]) for message in messages):
        raise ConfigError(
            f"The prompt of {origin} has been through the chat template already, so the template "
            "would be applied twice. Give the plain messages, without the template's markers."
        )
    try:
        return chat.prompt_ids(messages)
    except TemplateError as error:
        raise ConfigError(
            f"The model's chat template refuses the game's messages: {error}. "
            "Change their roles in the game, or pass another --model."
        ) from None


def check_positions(config: Any, longest: int, settings: Settings) -> None:
    limit = getattr(config, "max_position_embeddings", None) or longest
    if longest > limit and settings.backend == "cpu":  # On a GPU, Unsloth extends the positions.
        raise ConfigError(
            f"A prompt and its answer need {longest} tokens, and {settings.model} has {limit} "
            "positions. Shorten the prompts, lower max_answer_tokens or choose another --model."
        )
