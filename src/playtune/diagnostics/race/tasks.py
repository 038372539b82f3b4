"""The race's tasks. Their marks and settings were fixed on seed 100."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from playtune.config.recipe import load_recipe
from playtune.config.resolve import resolve
from playtune.config.settings import Settings
from playtune.plan import make_plan

PEER_LEARNING_RATES = (1e-4, 3e-4, 1e-3)
# A warm-up of the learning rate would waste most of the few steps that the stock trainer gets.
_SHARED = {"grpo.steps": 300, "grpo.warmup_steps": 0}
_SAVING_NOTHING = {"drafts": False, "grpo.replay_share": 0}


@dataclass(frozen=True)
class Task:
    recipe: str
    mark: float
    """The validation score to reach."""
    settings: dict[str, Any]
    plain: dict[str, Any] = field(default_factory=dict)
    """Further settings for plain GRPO, which the stock trainer follows too."""

    def prepared(self, machine: Mapping[str, Any]) -> tuple[Settings, Settings]:
        """Check the task, and return the settings of playtune and of plain GRPO.

        Every machine gets the sizes of the `cpu` profile, since the marks depend on them.
        """
        recipe, ours = load_recipe(self.recipe), _SHARED | self.settings | dict(machine)

        def checked(flags: dict[str, Any]) -> Settings:
            plan = make_plan(resolve(recipe, self.recipe, "cpu", list(flags.items())))
            return plan.settings.model_copy(update={"max_num_seqs": plan.max_num_seqs()})

        return checked(ours), checked(ours | _SAVING_NOTHING | self.plain)


TASKS = {
    "chain_sum": Task(
        "reasoning_gym",
        0.4,
        {
            "game.options": {"max_terms": 2, "max_digits": 2},
            "validation_games": 128,
            "grpo.eval_every": 4,
        },
    ),
    "functions": Task(
        "write_functions",
        0.3,
        {"validation_games": 96, "grpo.eval_every": 3},
    ),
    "lock": Task(
        "lock",
        0.8,
        {"game.digits": 2, "game.tries": 2, "sft.steps": 12, "grpo.eval_every": 2},
        plain={
            "grpo.legal_moves": "off",
            "grpo.estimator": "group",
            "grpo.groups": 4,
            "grpo.group_size": 8,
            "max_answer_tokens": 8,
        },
    ),
}
