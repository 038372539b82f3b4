"""All that is checked before the first step: first without the weights, then with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from playtune.backends.base import Backend, load_chat
from playtune.backends.device import peak_memory
from playtune.checks.findings import Findings
from playtune.checks.probes import Probed, probe_evaluation, probe_stage, probe_traces
from playtune.checks.sizes import check_disk, check_positions, opening_prompts, size
from playtune.checks.template import check_template
from playtune.checks.trial import Trial
from playtune.config.settings import GRPO, SFT, Distill, Settings
from playtune.distilling.gold import GoldStore
from playtune.distilling.teachers import Teachers, check_pair
from playtune.errors import FaultInUserCode, Stopped
from playtune.games.conformance import check_conformance
from playtune.model.chat import Chat
from playtune.model.rows import Ids, Row
from playtune.runs.directory import RunDirectory
from playtune.runs.exhaustion import MEMORY_ADVICE, is_out_of_memory
from playtune.runs.plan import Plan, PlannedStage
from playtune.runs.progress import Forecast, answers_per_step, duration
from playtune.sharing.tree import tree_size
from playtune.traces.batches import batches

_TRAINING_MATCHES = 64


class Preflight:
    """Nothing here may change the run: it has seeds of its own, and restores the adapter."""

    def __init__(
        self, plan: Plan, settings: Settings, directory: RunDirectory, findings: Findings
    ) -> None:
        self._plan, self._settings, self._findings = plan, settings, findings
        self._directory = directory
        self._stages = [each for each in plan.stages if each.stage.steps]
        self._prompts: dict[str, list[Ids]] = {}
        self._batches: dict[str, list[list[Row]]] = {}
        self.model_revision: str | None = None
        self.probed: dict[str, Probed] = {}
        self.paces: dict[str, float] = {}
        """Seconds for an answer, by kind of work."""

    def without_weights(self) -> None:
        settings, game = self._settings, self._plan.game
        chat, config = load_chat(settings.model)
        self.model_revision = getattr(config, "_commit_hash", None)
        for taught in settings.distillations:
            check_pair(settings, taught)
            if taught.gold and taught.gold_weight:
                store = GoldStore(Path(taught.gold), chat, settings.context)
                self._ok(f"{taught.gold} holds {len(store):,} gold trajectories, of {store.game}")
        prompts = opening_prompts(game, "validation", settings.validation_games, chat, settings)
        if settings.final_evaluation:
            prompts += opening_prompts(game, "final", settings.final_games, chat, settings)
        for planned in self._stages:
            stage = planned.stage
            if isinstance(stage, SFT):
                self._batches[stage.name] = batches(stage, planned.traces, chat, settings.context)
            else:
                count = max(_TRAINING_MATCHES, stage.groups)
                own = opening_prompts(planned.game, "train", count, chat, settings)
                self._prompts[stage.name] = own
                prompts += own
        longest = max(map(len, prompts), default=0)
        check_positions(config, longest + settings.max_answer_tokens, settings)
        self._ok(
            f"prompts of up to {longest} tokens and answers of {settings.max_answer_tokens} fit "
            f"the context of {settings.context}"
        )
        check_disk(config, settings, self._directory.path, self._findings)
        if self._findings.wants("probes"):
            try:
                probe_evaluation(game)
                for planned in self._stages:
                    self._findings.stage = planned.stage.name
                    self.probed[planned.stage.name] = probe_stage(planned, chat, self._findings)
                    self._check_growth(planned, chat)
                    if getattr(planned.stage, "traces", None) and game.seats == 1:
                        probe_traces(planned.game, planned.traces, self._findings)
            except FaultInUserCode as fault:
                self._findings.report(
                    "probes", f"{fault}\nThat was a trial answer, not the model's."
                )
            else:
                self._ok("the game and the rewards take good, empty and junk answers")
            self._findings.stage = None
        if self._findings.wants("conformance"):
            try:
                list(check_conformance(game))
            except FaultInUserCode as fault:
                self._findings.report("conformance", str(fault))
            else:
                self._ok("matches end, and repeat for the same seed and moves")

    def _check_growth(self, planned: PlannedStage, chat: Chat) -> None:
        conversations = self.probed[planned.stage.name].conversations
        longest = max((len(chat.prompt_ids(each[-1])) for each in conversations if each), default=0)
        if (needed := longest + self._settings.max_answer_tokens) > self._settings.context:
            self._findings.report(
                "outgrown",
                f"A trial match grew to {needed} tokens, and context is {self._settings.context}. "
                "Such matches will be ended early. Raise context, or shorten the game.",
            )

    def with_weights(self, backend: Backend, teachers: Teachers) -> None:
        findings = self._findings
        if self._settings.export:
            backend.export_source()  # now, and not after all the training
        if findings.wants("template"):
            opening = self._plan.game.match("train", 0).begin().observations
            with self._passing("prompts and end tokens follow the chat template"):
                check_template(backend, next(iter(opening.values())), findings)
        if self._stages and not any(each.requires_grad for each in backend.model.parameters()):
            raise Stopped("The adapter is frozen: none of its weights can be trained. Run doctor.")
        if not self._stages or not findings.wants("memory", "no_update", "sampler"):
            return
        try:
            self._try_steps(backend, teachers, Trial(backend, self._directory.scratch, findings))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            backend.model.zero_grad()
            self.paces.clear()
            findings.report(
                "memory", f"A trial step at the longest lengths ran out of memory. {MEMORY_ADVICE}"
            )
        else:
            left = duration(Forecast(self._settings, self.paces).seconds_left())
            peak = size(peak_memory(backend.model.device))
            self._directory.say(
                f"  Peak memory {peak}. The run should take about {left}, less if answers repeat."
            )

    def _try_steps(self, backend: Backend, teachers: Teachers, trial: Trial) -> None:
        length: float = self._settings.max_answer_tokens
        with self._passing("a trial step at the longest lengths trains the adapter"):
            if sft := [each.stage for each in self._stages if isinstance(each.stage, SFT)]:
                stage = max(sft, key=lambda each: max(map(_longest, self._batches[each.name])))
                own = self._batches[stage.name]
                pace = trial.sft_step(stage, max(own, key=_longest))
                tokens = fmean(tree_size([row.inputs for row in batch]) for batch in own[:16])
                self.paces["sft"] = pace * tokens / stage.batch_size
                length = min(length, fmean(len(row.answer) for batch in own for row in batch))
            tried: list[tuple[GRPO | Distill, float]] = []
            for kind in ("distill", "grpo"):
                if alike := [each for each in self._stages if each.stage.kind == kind]:
                    planned = max(alike, key=lambda each: len(self._longest_prompt(backend, each)))
                    last, prompt = planned.stage, self._longest_prompt(backend, planned)
                    if isinstance(last, Distill):
                        tried.append((last, trial.distill_step(last, teachers[last.name], prompt)))
                    elif isinstance(last, GRPO):
                        tried.append((last, trial.grpo_step(last, prompt)))
        if tried:
            self._try_sampler(trial, *tried[-1], length)

    def _try_sampler(self, trial: Trial, stage: GRPO | Distill, pace: float, length: float) -> None:
        """The projection takes answers to be as long as the traces', or else as long as allowed."""
        prompts, answers = self._prompts[stage.name][: stage.groups], answers_per_step(stage)
        with self._passing("the sampler follows a changed adapter"):
            sampler = trial.sampler(
                stage, [each for each in prompts for _ in range(stage.group_size)]
            )
        conversations = self.probed.get(stage.name, Probed()).conversations
        # Equal prompts are computed once, so only the different ones count.
        different = {repr(each) for own in conversations for each in own}
        turns = max(len(different) / len(conversations), 1) if conversations else 1
        sampling = turns * (sampler.first_token + sampler.later_token * (length - 1))
        learning = turns * pace * (tree_size(prompts) + answers * length)
        self.paces |= {
            stage.kind: (sampling + learning) / answers,
            "evaluation": sampling / answers,
        }

    def _longest_prompt(self, backend: Backend, planned: PlannedStage) -> Ids:
        name, room = planned.stage.name, self._settings.context - self._settings.max_answer_tokens
        conversations = self.probed.get(name, Probed()).conversations
        later = [backend.chat.prompt_ids(each[-1])[:room] for each in conversations if each]
        return max([*self._prompts[name], *later], key=len)

    @contextmanager
    def _passing(self, what: str) -> Iterator[None]:
        before = self._findings.count
        yield
        if self._findings.count == before:
            self._ok(what)

    def _ok(self, what: str) -> None:
        self._directory.say(f"  ok  {what}")


def _longest(rows: list[Row]) -> int:
    return max(len(row.ids) for row in rows)
