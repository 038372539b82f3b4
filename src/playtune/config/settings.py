"""Every setting of a run. docs/configuration.md says what each one does."""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, model_validator

from playtune.config import trl_names
from playtune.games.reward_specs import RewardSpec, parse_rewards
from playtune.games.types import SELF

Count = Annotated[int, Field(ge=1, le=1_000_000)]
CountOrZero = Annotated[int, Field(ge=0, le=1_000_000)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
MOST_SEQUENCES = 1024  # Each sequence costs vLLM a row of logits, and more CUDA graphs.
_MIN_TEMPERATURE = 0.01  # vLLM raises any lower temperature, except 0, to this value.
# An empty location is refused. It may come from an unset shell variable, and would otherwise be
# treated as not given.
Location = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]
Rewards = list[Annotated[Any, PlainSerializer(lambda r: str(r) if type(r) is RewardSpec else r)]]

# These opponents are models, as `self` is.
POOL, SECOND, FROZEN = "pool", "second", "frozen"
LOADED = "loaded"  # The player name of the adapter that was passed to --adapter.
Schedule = Literal["linear", "cosine", "constant_with_warmup"]
AdvantageScale = Literal["batch", "group", "trl", "rank", "none"]
StageName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]


def seat_name(seat: int) -> str:
    """Return the name under which the adapter of a seat other than 0 is stored."""
    return SECOND if seat == 1 else f"seat{seat}"


def _check_eval_temperature(temperature: float) -> float:
    if temperature and temperature < _MIN_TEMPERATURE:
        raise ValueError(f"give 0 for greedy decoding, or at least {_MIN_TEMPERATURE}")
    return temperature


def _check_importance_cap(cap: float) -> float:
    if cap and cap < 1:
        raise ValueError("give 0 for no correction, or at least 1")
    return cap


def _location_or_rows(value: Any) -> Any:
    if isinstance(value, int | float) or (isinstance(value, str) and not value):
        raise ValueError("give a file, a dataset's name, or rows such as a Dataset")
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class _Stage(_Frozen):
    name: StageName
    steps: CountOrZero = 100
    warmup_steps: CountOrZero = 5
    max_grad_norm: Positive = 1.0
    game: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _refuse_trl_names(cls, values: Any) -> Any:
        for name in values.keys() - cls.model_fields.keys() if isinstance(values, dict) else ():
            if hint := trl_names.pointer(name, {"": cls.model_fields["kind"].default}):
                raise ValueError(f"{cls.__name__} has no {name}. {hint}")
        return values

    def validates_at(self, step: int) -> bool:
        every = getattr(self, "eval_every", 0)
        return step == self.steps or bool(every and step % every == 0)


class SFT(_Stage):
    """A supervised warm start, with loss on the answers only."""

    kind: Literal["sft"] = "sft"
    name: StageName = "sft"
    learning_rate: Positive = 2e-4
    schedule: Schedule = "linear"
    batch_size: Count = 8
    traces: Annotated[Any, AfterValidator(_location_or_rows)] = None
    """A path, a dataset's name, or rows such as a Dataset. In `Settings` it is always text."""
    teacher: str | None = None
    """The name of an opponent whose moves are the traces, in place of the game's teacher."""
    keep_leaked: bool = False
    keep_reasoning: bool = True

    @property
    def answers_per_step(self) -> int:
        return self.batch_size


class GRPO(_Stage):
    """Reinforcement learning with the DAPO loss, on groups of episodes of the same match."""

    kind: Literal["grpo"] = "grpo"
    rewards: Rewards = []
    """Names, paths, functions, or (reward, weight) pairs. In `Settings` they are RewardSpecs."""
    learning_rate: Positive = 2e-5
    schedule: Schedule = "constant_with_warmup"
    groups: Count = 8
    group_size: int = Field(default=8, ge=2, le=1024)
    temperature: float = Field(default=1.0, ge=_MIN_TEMPERATURE)
    advantage_scale: AdvantageScale = "batch"
    mask_truncated: bool | None = None
    overlong_tokens: CountOrZero = 0
    overlong_penalty: Positive = 1.0
    replay_share: float = Field(default=0.5, ge=0, lt=1)
    end_when_flat: bool = True
    updates_per_rollout: Count = 1
    clip_low: float = Field(default=0.2, gt=0, lt=1)
    clip_high: Positive = 0.28
    importance_cap: Annotated[float, AfterValidator(_check_importance_cap)] | None = None
    kl_weight: NonNegative = 0.0
    kl_reference: Literal["stage", "start", "base", "uniform"] = "stage"
    kl_renew_every: CountOrZero = 0
    optimizer: Literal["adamw", "muon"] = "adamw"
    momentum: float | None = Field(default=None, ge=0, lt=1)
    """The optimizer's momentum, or AdamW's first beta. None means 0 in self-play, else 0.9."""
    legal_moves: Literal["listed", "drawn", "off"] = "listed"
    playouts: int = Field(default=0, ge=0, le=4096)
    eval_every: CountOrZero = 0
    dead_group_limit: CountOrZero = 64
    invalid_penalty: NonNegative = 0.0
    entropy_weight: NonNegative = 0.0
    final_entropy_weight: NonNegative | None = None
    opponents: list[str] = Field(default=["self"], min_length=1)
    snapshot_every: Count = 10
    pool_size: Count = 8
    estimator: Literal["group", "position", "seat", "aligned"] = "group"
    discount: float = Field(default=1.0, ge=0, le=1)
    alignment: NonNegative = 0.5
    critic: bool = False
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    branches: bool = False

    def entropy_weight_at(self, rollout: int) -> float:
        """Return the weight of the entropy bonus for a rollout.

        It is constant for the first half of the stage, and then moves linearly to
        `final_entropy_weight`, if that is set.
        """
        if self.final_entropy_weight is None:
            return self.entropy_weight
        progress = max(2 * (rollout + 1) * self.updates_per_rollout / self.steps - 1, 0)
        return self.entropy_weight + min(progress, 1) * (
            self.final_entropy_weight - self.entropy_weight
        )

    @property
    def answers_per_step(self) -> int:
        return self.groups * self.group_size

    @property
    def ranks_cut_off_last(self) -> bool:
        return self.mask_truncated is None

    @property
    def learns_within_groups(self) -> bool:
        """Return whether advantages come only from reward differences within a group.

        If they do, a group with equal rewards gives no gradient.
        """
        return self.estimator == "group" and not self.critic and not self.playouts

    def momentum_for(self, seats: int) -> float:
        """Return the momentum for a game with this many seats.

        The default in self-play is 0, because momentum makes players who learn from each other
        cycle around an equilibrium.
        """
        is_self_play = seats > 1 and not {SELF, POOL, SECOND}.isdisjoint(self.opponents)
        return (0.0 if is_self_play else 0.9) if self.momentum is None else self.momentum

    @property
    def judges_all_seats(self) -> bool:
        return self.estimator == "aligned" or self.critic


class Distill(_Stage):
    """Distillation: the student learns a teacher's token distributions.

    It trains on its own answers (on-policy) and on the teacher's answers (gold).
    """

    kind: Literal["distill"] = "distill"
    name: StageName = "distill"
    teacher: Location | None = None
    learning_rate: Positive = 1e-4
    schedule: Schedule = "linear"
    groups: Count = 16
    group_size: int = Field(default=1, ge=1, le=1024)
    loss: Literal["full", "sampled"] = "full"
    anchor_weight: NonNegative = 0.05
    gold_weight: float = Field(default=0.5, ge=0, le=1)
    gold_decay: NonNegative = 0.0
    gold: Location | None = None
    gold_matches: Count = 4096
    batch_size: Count = 16
    top_k: int = Field(default=128, ge=1, le=4096)
    drop_truncated: bool = False
    eval_every: CountOrZero = 0

    @property
    def answers_per_step(self) -> int:
        return self.groups * self.group_size + (self.batch_size if self.gold_weight else 0)

    def gold_weight_at(self, step: int) -> float:
        return self.gold_weight * max(0.0, 1 - self.gold_decay * step / self.steps)


Stage = SFT | GRPO | Distill
STAGE_TYPES: dict[str, type[Stage]] = {"sft": SFT, "grpo": GRPO, "distill": Distill}


def _specs(rewards: list[Any]) -> list[Any]:
    return parse_rewards(rewards, {})


def _with_specs(stage: Stage) -> Stage:
    if isinstance(stage, GRPO):
        return stage.model_copy(update={"rewards": _specs(stage.rewards)})
    return stage


Level = Literal["stop", "warn", "off"]


class Checks(_Frozen):
    """What each check does when it finds a problem. See docs/troubleshooting.md."""

    disk: Level = "stop"
    conformance: Level = "stop"
    probes: Level = "stop"
    rejected_traces: Level = "warn"
    leaked_traces: Level = "warn"
    warm_start: Level = "warn"
    verdict: Level = "stop"
    template: Level = "stop"
    sampler: Level = "stop"
    memory: Level = "stop"
    no_update: Level = "stop"
    empty_answers: Level = "stop"
    truncation: Level = "stop"
    outgrown: Level = "warn"
    identical_samples: Level = "stop"
    flat_reward: Level = "stop"
    flat_component: Level = "warn"
    flat_score: Level = "warn"
    reward_hacking: Level = "warn"
    lost_stage: Level = "warn"
    failed_reward: Level = "warn"
    looping: Level = "warn"
    divergence: Level = "warn"
    non_finite: Level = "stop"
    export: Level = "stop"


class ModelSpec(_Frozen):
    """The settings that a backend needs: the model, how it answers, and how it is evaluated."""

    seed: int = Field(default=0, ge=0, lt=2**31)
    backend: Literal["cpu", "gpu"]
    model: Location
    adapter: Location | None = None
    frozen: Location | None = None
    lora_rank: int = Field(default=16, ge=1, le=512)
    lora_alpha: Count = 32
    full_training: bool = False
    cpu_precision: Literal["auto", "fp32", "bf16"] = "fp32"
    load_in_4bit: bool = False
    prefix_sharing: bool = True
    drafts: bool | None = None
    """None means on for a CPU. A GPU has them off, since they need vLLM's older model runner."""
    unsloth_loss: bool = False
    sampler: Literal["vllm", "model", "vllm_or_model"] = "vllm"
    max_num_seqs: int | None = Field(default=None, ge=1, le=MOST_SEQUENCES)
    context: Count = 2048
    max_answer_tokens: Count = 400
    chat_template: str | None = None
    """The template's Jinja text. If the user named a file, this is the file's content."""
    thinking: bool | None = None
    token_budget: Count
    eval_temperature: Annotated[float, AfterValidator(_check_eval_temperature)] = 0.0
    validation_games: CountOrZero = 144
    final_games: int | None = Field(default=None, ge=2, le=1_000_000)
    """The number of final games. If it is None, `make_plan` chooses the number."""

    def games_in(self, split: Literal["train", "validation", "final"]) -> int:
        """Return how many validation games or final games are played."""
        if split != "final":
            return self.validation_games
        return self.final_games or (256 if self.backend == "cpu" else 288)

    @property
    def has_lora(self) -> bool:
        return self.lora_rank > 0 and not self.full_training

    @property
    def is_4bit(self) -> bool:
        return self.load_in_4bit and self.backend == "gpu"

    @property
    def judged_precision(self) -> Literal["16bit", "fp32"]:
        """Return the precision in which the run's model is evaluated."""
        return "fp32" if self.backend == "cpu" and self.cpu_precision != "bf16" else "16bit"


class Settings(ModelSpec):
    recipe: str
    profile: str
    game_file: str
    game: dict[str, Any]
    stages: tuple[Annotated[Stage, Field(discriminator="kind"), AfterValidator(_with_specs)], ...]
    given: dict[str, Any] = Field(default_factory=dict, exclude=True)
    """Games and rewards that are Python objects, keyed by the text that stands for each."""

    prune_channels: float = Field(default=0, ge=0, lt=1)
    prune_layers: CountOrZero = 0
    code_timeout: float = Field(default=300, ge=0, le=1_000_000)
    score_rewards: Annotated[Rewards, AfterValidator(_specs)] | None = None
    group_rows: bool = True
    roll_back: bool = True
    final_adapter: Literal["last", "best"] = "last"
    final_evaluation: bool = True
    export: bool = True
    export_precision: Literal["auto", "16bit", "fp32"] = "auto"
    checkpoint_every: CountOrZero = 25
    checkpoint_minutes: NonNegative = 5
    keep_checkpoints: Count = 2
    report_to: list[Literal["tensorboard", "wandb", "trackio"]] = []
    checks: Checks = Checks()

    @property
    def distillations(self) -> list[Distill]:
        return [stage for stage in self.stages if isinstance(stage, Distill)]

    @property
    def scoring_rewards(self) -> list[RewardSpec]:
        """Return the rewards that serve as the score of a dataset that has none."""
        first = next((stage.rewards for stage in self.stages if isinstance(stage, GRPO)), [])
        return first if self.score_rewards is None else self.score_rewards

    @property
    def prunes(self) -> bool:
        """Return whether the student is a pruned copy of the model.

        That is so if a distillation stage names no teacher. The unpruned model then teaches it.
        """
        return any(stage.teacher is None for stage in self.distillations)
