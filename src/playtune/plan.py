"""Loads and checks the parts of a run that need no model, so that errors appear at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from playtune.config.adapters import is_missing_folder, require_frozen_to_fit
from playtune.config.settings import (
    FROZEN,
    GRPO,
    MOST_SEQUENCES,
    POOL,
    SECOND,
    SFT,
    Distill,
    Settings,
    Stage,
)
from playtune.data.batches import stage_traces
from playtune.data.leaks import held_out_questions
from playtune.data.traces import Trace, open_traces
from playtune.evaluation.outlook import choose_final_games
from playtune.games import given as objects
from playtune.games import plugins
from playtune.games.loaded import LoadedGame
from playtune.games.loading import IN_A_RECIPE, files_used_by, load_guarded_game, object_fingerprint
from playtune.games.rewards import OVERLONG, Reward, load_rewards, require_columns
from playtune.games.traits import lists_moves
from playtune.games.types import RANDOM, SELF, Messages, Split
from playtune.rows.source import Source
from playtune.training.trackers import require_trackers
from playtune.utils.errors import ConfigError, FaultInUserCode, listed, unknown
from playtune.utils.seeds import seed_globals
from playtune.utils.served import is_served, served_model


@dataclass(frozen=True)
class PlannedStage:
    stage: Stage
    game: LoadedGame
    rewards: list[Reward] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    source: Source | None = None
    """The rows that the traces were read from. It is None if a scripted teacher wrote them."""
    leaked: dict[str, Split] = field(default_factory=dict)
    """The traces that contain a held-out question: each trace's origin, and that split."""


@dataclass(frozen=True)
class Plan:
    settings: Settings
    game: LoadedGame
    """The game as it is evaluated, without the options that stages change for training."""
    stages: list[PlannedStage]
    remarks: Sequence[str] = ()

    def fingerprints(self, with_weights: bool = True) -> dict[str, str]:
        files = {*self.code_files(), *self.imported_files(), *self.game.files()}
        for planned in self.stages:
            files |= {*planned.game.files()}
            files |= {path.resolve() for path in getattr(planned.source, "files", ())}
        given_objects = {
            text: self.settings.given[text] for text in self._sources() if objects.is_given(text)
        }
        files = files.union(*map(files_used_by, given_objects.values()))
        hashes = {str(path): plugins.fingerprint(path) for path in sorted(files)}
        hashes |= {text: object_fingerprint(value) for text, value in given_objects.items()}
        for stage, game in [
            (None, self.game),
            *((planned.stage.name, planned.game) for planned in self.stages),
        ]:
            for member, rows in game.fingerprints().items():
                if rows not in hashes.values():
                    hashes[" of ".join(filter(None, ["the dataset", member, stage]))] = rows
        for planned in self.stages:
            if planned.source is not None and not planned.source.files:
                hashes[f"the traces of {planned.stage.name}"] = planned.source.fingerprint
        taught = [
            name
            for distillation in self.settings.distillations
            for name in (distillation.teacher, distillation.gold)
        ]
        for name in (self.settings.model, self.settings.adapter, self.settings.frozen, *taught):
            if with_weights and name and Path(name).is_dir():
                hashes[str(Path(name).resolve())] = plugins.weights_fingerprint(Path(name))
        return hashes

    def _sources(self) -> dict[str, plugins.Kind]:
        """Return the sources of the game and the rewards, each with its kind.

        A source is a bundled name, a path, or the text that stands for a Python object.
        """
        stages = (planned.stage for planned in self.stages if isinstance(planned.stage, GRPO))
        specs = [spec for stage in stages for spec in stage.rewards]
        specs += self.settings.scoring_rewards if self.game.is_scored_by_rewards else ()
        rewards = (spec.object or spec.source for spec in specs)
        game = self.settings.game_file.removesuffix(IN_A_RECIPE)
        kind: plugins.Kind = "game" if game == self.settings.game_file else "recipe"
        return {**dict.fromkeys(rewards, "reward"), game: kind}

    @property
    def trained_games(self) -> set[str | None]:
        """Return the names of the mixture's games that are trained on.

        If no stage has steps, return the games that training would use.
        """
        games = [planned.game for planned in self.stages if planned.stage.steps] or [self.game]
        return {name for game in games for name in game.weights}

    def code_files(self) -> set[Path]:
        sources = self._sources().items()
        return {
            plugins.locate(kind, source) for source, kind in sources if not objects.is_given(source)
        }

    def imported_files(self) -> set[Path]:
        return {file for path in self.code_files() for file in plugins.imported_by(path)}

    def max_num_seqs(self) -> int | None:
        """Return how many sequences vLLM should hold at once.

        Unless it is set, the number is chosen to fit a whole step. Unsloth's default may be lower.
        """
        stages = [
            planned.stage
            for planned in self.stages
            if planned.stage.steps and not isinstance(planned.stage, SFT)
        ]
        if self.settings.max_num_seqs or not stages:
            return self.settings.max_num_seqs
        requests = max(stage.groups * stage.group_size for stage in stages) * self.game.seats
        for_evaluation = 32 if self.settings.profile == "t4" else 128
        return min(max(requests, for_evaluation), MOST_SEQUENCES)

    def sample_conversations(self, count: int) -> list[Messages]:
        """Return conversations of training matches, with any scripted teacher's answers."""
        return [
            self.game.demonstration(seed)
            or self.game.match("train", seed).begin().observations.get(0, [])
            for seed in range(count)
        ]

    def sample_texts(self) -> list[str]:
        """Return texts of the game on which to train a tokenizer."""
        return [
            message["content"]
            for conversation in self.sample_conversations(256)
            for message in conversation
        ]


def make_plan(settings: Settings) -> Plan:
    timeout, given = settings.code_timeout, settings.given

    def load(options: dict[str, Any]) -> LoadedGame:
        source = settings.game_file
        rewards = settings.scoring_rewards
        return load_guarded_game(source, options, timeout, given, rewards, settings.group_rows)

    game = load(settings.game)
    for member in (member for member in game.members.values() if member.seats > 1):
        try:
            member.evaluation_opponents()
        # The usual cause is a setting that names an unknown opponent.
        except FaultInUserCode as fault:
            raise ConfigError(str(fault)) from None
    require_trackers(settings)
    if settings.final_adapter == "best" and not settings.validation_games:
        raise ConfigError("final_adapter=best needs validation_games above zero.")
    _check_served(settings)
    if Path(settings.model, "adapter_config.json").is_file():
        raise ConfigError(f"{settings.model} is an adapter. Pass it to --adapter, not --model.")
    if is_missing_folder(settings.model):
        raise ConfigError(
            f"There is no model at {settings.model}. Pass its folder or name to --model."
        )
    if settings.frozen:
        if any(member.seats == 1 for member in game.members.values()):
            raise ConfigError(
                "The setting frozen names an opponent, so it needs a game of two seats or more."
            )
        require_frozen_to_fit(settings)
    stages, remarks = [], []
    final_games = choose_final_games(settings, game.members.values())
    settings = settings.model_copy(update={"final_games": final_games})
    if "eval_temperature" not in settings.model_fields_set and game.holds_out_draws:
        settings = settings.model_copy(update={"eval_temperature": 1.0})
    counts: dict[Split, int] = {"validation": settings.validation_games, "final": final_games}
    # A teacher's traces can take long to write, so the other stages are checked first.
    for stage in sorted(settings.stages, key=lambda stage: isinstance(stage, SFT)):
        # The scripted teacher may use the global random generators.
        seed_globals(settings.seed, stage.name)
        stage_game = load(settings.game | stage.game)
        # A stage's data, or another game of a mixture, may contain the run's held-out rows.
        if rows := stage_game.training_rows():
            stage_game = stage_game.without(game.held_out(counts))
        if (left_out := rows - stage_game.training_rows()) and stage.steps:
            remarks.append(
                f"{stage.name} leaves out {left_out:,} rows that are held out for evaluation."
            )
        if isinstance(stage, GRPO):
            _check_players(stage, stage_game, bool(settings.frozen))
            rewards = _with_game_rewards(load_rewards(stage.rewards, timeout, given), stage_game)
            if not rewards:
                raise ConfigError(f"{stage.name}.rewards is empty. Name at least 1 reward.")
            _check_legal_moves(stage, stage_game, rewards)
            _check_overlong(stage, rewards, settings.max_answer_tokens)
            stages.append(PlannedStage(stage, stage_game, rewards=rewards))
        elif isinstance(stage, Distill):
            stages.append(PlannedStage(stage, stage_game))
        else:
            held_out = partial(held_out_questions, game, counts)
            source = _trace_source(stage, given)
            traces, leaked = stage_traces(stage, source, stage_game, settings.seed, held_out)
            stages.append(PlannedStage(stage, stage_game, [], traces, source, leaked))
            if unused := listed(sorted({name for trace in traces for name in trace.unused})):
                remarks.append(f"{stage.name} does not use these keys of its traces: {unused}.")
    stages.sort(key=lambda planned: settings.stages.index(planned.stage))
    plan = Plan(settings, game, stages, remarks)
    _check_imports(plan.imported_files())
    return plan


def _check_served(settings: Settings) -> None:
    teachers = [getattr(stage, "teacher", None) for stage in settings.stages]
    if any(map(is_served, teachers)):
        raise ConfigError(
            "A served model teaches through a file of its games. Write one with `traces RECIPE "
            "--teacher URL#MODEL --out FILE`, and pass it to --traces."
        )
    if is_served(settings.frozen) or (is_served(settings.model) and settings.frozen):
        raise ConfigError(
            "The setting frozen works only between two adapters. To train against a served model, "
            "name it in grpo.opponents."
        )
    if is_served(settings.model) and settings.stages:
        raise ConfigError(
            "A served model can play, but it cannot be trained. Pass its weights to --model, or "
            "pass its URL to `eval`."
        )


def _trace_source(stage: SFT, given: objects.Given) -> Source | None:
    if not (name := stage.traces):
        return None
    return open_traces(objects.find(given, name) if objects.is_given(name) else name)


def _with_game_rewards(rewards: list[Reward], game: LoadedGame) -> list[Reward]:
    if (columns := game.columns()) is not None:
        require_columns(rewards, columns)
    game_rewards = {reward.name: reward for member in game.trained for reward in member.own_rewards}
    for name in game_rewards.keys() & {reward.name for reward in rewards}:
        raise ConfigError(f"A reward and an environment are both called {name}. Rename one.")
    return [*rewards, *game_rewards.values()]


def _check_imports(files: set[Path]) -> None:
    by_name: dict[str, Path] = {}
    for file in sorted(files):
        if (other := by_name.setdefault(file.stem, file)) != file:
            raise ConfigError(f"{other} and {file} are both imported as {file.stem}. Rename one.")


def _check_overlong(stage: GRPO, rewards: list[Reward], cap: int) -> None:
    if stage.overlong_tokens > cap:
        raise ConfigError(
            f"{stage.name}.overlong_tokens is more than max_answer_tokens ({cap}). Lower it: a "
            "fifth of max_answer_tokens is usual."
        )
    if stage.overlong_tokens and any(reward.name == OVERLONG for reward in rewards):
        raise ConfigError(
            f"{stage.name}.overlong_tokens is logged as the reward `{OVERLONG}`. Rename your "
            "reward of that name."
        )


def _check_legal_moves(stage: GRPO, game: LoadedGame, rewards: list[Reward]) -> None:
    if (stage.playouts or stage.legal_moves == "drawn") and RANDOM not in game.opponents():
        raise ConfigError(
            f"{stage.name}: playouts and legal_moves=drawn need random play. Have each Step list "
            "its `choices`, or give the game an opponent called `random`."
        )
    if not stage.playouts:
        return
    if stage.legal_moves == "off" or stage.estimator == "aligned":
        what = "legal_moves=off" if stage.legal_moves == "off" else "estimator=aligned"
        raise ConfigError(f"{stage.name}: {what} cannot use playouts. Set {stage.name}.playouts=0.")
    if stage.legal_moves == "listed" and not lists_moves(game):
        raise ConfigError(
            f"{stage.name}: playouts evaluate legal moves, but the game lists no `choices`. List "
            f"them, or set {stage.name}.legal_moves=drawn to use the moves of the opponent "
            "`random`."
        )
    if judges := [reward.name for reward in rewards if reward.is_judge]:
        raise ConfigError(
            f"{stage.name}: the judge {judges[0]} would have to score thousands of playouts in "
            f"each step. Set {stage.name}.playouts=0."
        )


def _check_players(stage: GRPO, game: LoadedGame, has_frozen: bool) -> None:
    if stage.critic and stage.optimizer == "muon":
        raise ConfigError(
            f"{stage.name}: Muon cannot train a critic's head. Set {stage.name}.optimizer=adamw, "
            "with a sixth of the learning rate."
        )
    if game.seats == 1 and stage.opponents != [SELF]:
        raise ConfigError(f"{stage.name}: opponents need a game of two seats or more.")
    if game.seats != 2 and stage.estimator == "aligned":
        raise ConfigError(f"{stage.name}: estimator=aligned needs a game of two seats.")
    for name in stage.opponents:
        if is_served(name):
            served_model(name)
        elif name not in (known := [SELF, POOL, SECOND, *[FROZEN] * has_frozen, *game.opponents()]):
            if name == FROZEN:
                raise ConfigError(
                    "The opponent `frozen` needs an adapter. Pass --set frozen=FOLDER."
                )
            raise unknown("opponent", name, known)
    if SECOND in stage.opponents and len(set(stage.opponents)) > 1:
        raise ConfigError(
            f"{stage.name}: the opponent `second` gives each seat its own adapter, so it cannot be "
            "mixed with other opponents. Name it alone."
        )
    if stage.estimator == "seat" and len(game.trained) > 1:
        raise ConfigError(
            f"{stage.name}: estimator=seat would give all games of a mixture one baseline. Use "
            "estimator=group, which compares each seat with its own group."
        )
    if stage.branches and stage.estimator != "aligned":
        raise ConfigError(f"{stage.name}.branches needs estimator=aligned.")
    if stage.critic and stage.estimator not in ("group", "aligned"):
        raise ConfigError(
            f"{stage.name}.critic and estimator={stage.estimator} both provide a baseline. Choose "
            "one."
        )
