"""All of a run that can be loaded and checked without the model, so that errors come at once."""

from dataclasses import dataclass, field
from pathlib import Path

from playtune import plugins
from playtune.config.adapters import is_missing_folder
from playtune.config.settings import (
    GRPO,
    MOST_SEQUENCES,
    POOL,
    SECOND,
    SFT,
    Distill,
    Settings,
    Stage,
)
from playtune.errors import BadInput, FaultInUserCode, unknown
from playtune.games.loading import load_guarded_game
from playtune.games.rewards import Reward, load_rewards
from playtune.games.types import SELF, Game, Messages
from playtune.seeds import seed_globals
from playtune.traces.batches import stage_traces
from playtune.traces.forms import Trace
from playtune.training.trackers import require_trackers


@dataclass(frozen=True)
class PlannedStage:
    stage: Stage
    game: Game
    rewards: list[Reward] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    settings: Settings
    game: Game
    """As it is evaluated, whatever the stages change for training."""
    stages: list[PlannedStage]

    def fingerprints(self, with_weights: bool = True) -> dict[str, str]:
        files = {plugins.locate("game", self.settings.game_file), *self.game.files()}
        for planned in self.stages:
            files |= {*planned.game.files()}
            files |= {reward.code.path for reward in planned.rewards}
            if isinstance(planned.stage, SFT) and planned.stage.traces:
                files.add(Path(planned.stage.traces).resolve())
        found = {str(path): plugins.fingerprint(path) for path in sorted(files)}
        taught = [
            name for each in self.settings.distillations for name in (each.teacher, each.gold)
        ]
        for name in (self.settings.model, self.settings.adapter, *taught):
            if with_weights and name and Path(name).is_dir():
                found[str(Path(name).resolve())] = plugins.weights_fingerprint(Path(name))
        return found

    def max_num_seqs(self) -> int | None:
        """Enough for all of a step's requests at once, which Unsloth's own choice may not be."""
        stages = [e.stage for e in self.stages if e.stage.steps and not isinstance(e.stage, SFT)]
        if self.settings.max_num_seqs or not stages:
            return self.settings.max_num_seqs
        requests = max(each.groups * each.group_size for each in stages) * self.game.seats
        for_evaluation = 32 if self.settings.profile == "t4" else 128
        return min(max(requests, for_evaluation), MOST_SEQUENCES)

    def sample_conversations(self, count: int) -> list[Messages]:
        """Of training matches, with the scripted teacher's answers if there is one."""
        return [
            self.game.demonstration(seed)
            or self.game.match("train", seed).begin().observations.get(0, [])
            for seed in range(count)
        ]

    def sample_texts(self) -> list[str]:
        """To train a tokenizer on."""
        return [each["content"] for own in self.sample_conversations(256) for each in own]


def make_plan(settings: Settings) -> Plan:
    game = load_guarded_game(settings.game_file, settings.game, settings.code_timeout)
    if game.seats > 1:
        try:
            game.evaluation_opponents()
        except FaultInUserCode as fault:  # most often a setting that names no opponent
            raise BadInput(str(fault)) from None
    require_trackers(settings)
    if settings.final_adapter == "best" and not settings.validation_games:
        raise BadInput("final_adapter=best needs validation_games above zero.")
    if Path(settings.model, "adapter_config.json").is_file():
        raise BadInput(f"{settings.model} is an adapter. Pass it to --adapter, not --model.")
    if is_missing_folder(settings.model):
        raise BadInput(
            f"There is no model at {settings.model}. Pass its folder or name to --model."
        )
    stages = []
    for stage in settings.stages:
        seed_globals(settings.seed, stage.name)  # for the teacher
        own_game = load_guarded_game(
            settings.game_file, settings.game | stage.game, settings.code_timeout
        )
        if isinstance(stage, GRPO):
            _check_players(stage, own_game)
            rewards = load_rewards(stage.rewards, settings.code_timeout)
            stages.append(PlannedStage(stage, own_game, rewards=rewards))
        elif isinstance(stage, Distill):
            stages.append(PlannedStage(stage, own_game))
        else:
            traces = stage_traces(stage, own_game, settings.seed)
            stages.append(PlannedStage(stage, own_game, traces=traces))
    return Plan(settings, game, stages)


def _check_players(stage: GRPO, game: Game) -> None:
    if game.seats == 1 and (stage.opponents != [SELF] or stage.estimator == "aligned"):
        raise BadInput(f"{stage.name}: opponents and estimator=aligned need a game of two seats.")
    for name in stage.opponents:
        if name not in (known := [SELF, POOL, SECOND, *game.opponents()]):
            raise unknown("opponent", name, known)
    if SECOND in stage.opponents and len(set(stage.opponents)) > 1:
        raise BadInput(f"{stage.name}: with `second` each seat has its own adapter. Name it alone.")
    if stage.branches and stage.estimator != "aligned":
        raise BadInput(f"{stage.name}.branches needs estimator=aligned.")
    if stage.critic and stage.estimator == "seat":
        raise BadInput(f"{stage.name}.critic is a baseline, as is estimator=seat. Choose one.")
