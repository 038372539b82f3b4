"""Wraps a user's game in checks, so that the rest of playtune can trust what it returns."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pydantic import InstanceOf

from playtune.games.dataset import DatasetGame
from playtune.games.guarded_match import GuardedMatch, checked_messages
from playtune.games.loop import Scoring, scripted_demonstration
from playtune.games.rewards import Reward, with_scores_from
from playtune.games.sameness import asked, key_of
from playtune.games.trl_style import RewardLog
from playtune.games.types import (
    RANDOM,
    SELF,
    Control,
    Episode,
    Game,
    Match,
    Messages,
    Opponent,
    Picture,
    Split,
    episode_copy,
)
from playtune.games.user_code import UserCode
from playtune.utils.errors import FaultInUserCode
from playtune.utils.seeds import seed_globals

MOST_CELLS = 10_000
_MANY_OPENINGS = 32
_DRAWS = (
    "No prompt is held out. The verdict will be on fresh samples for the training prompts, so it "
    "says nothing about other prompts."
)
_MODELS = (SELF, "pool", "second")
_PLAYERS = ("model", "start", "base", "teacher", "loaded", "start_greedy")


class GuardedGame(Scoring):
    game: InstanceOf[Game]
    code: InstanceOf[UserCode]
    scorers: tuple[InstanceOf[Reward], ...] = ()
    """The rewards whose weighted sum is a dataset's score."""
    has_own_score: bool = True
    """Whether the game defines its own score. If it does not, the scorers are training rewards."""
    own_rewards: tuple[InstanceOf[Reward], ...] = ()
    """The rewards of the game's environments. Every stage adds them to its own rewards."""
    code_files: tuple[Path, ...] = ()
    """The game's source files that the run's settings do not name."""

    @property
    def seats(self) -> int:  # type: ignore[override]
        return self.game.seats

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return bool(self.game.closed) or self.holds_out_draws

    @cached_property
    def holds_out_draws(self) -> bool:
        """Whether evaluation uses the training prompts, with fresh samples and fresh seeds."""
        if not (dataset := self.dataset) or not dataset.rows.is_shared:
            return False
        if not dataset.environment_factory or dataset.hold_out == "draws":
            return True
        # An environment may make up each task, or keep it behind its tools.
        openings = {repr(prompt) for prompt in self.openings("train", _MANY_OPENINGS)}
        has_tools = any(toolbox.described for toolbox in dataset.toolboxes.values())
        return not has_tools and len(openings) <= dataset.rows.prompts

    @property
    def perfect_information(self) -> bool | None:  # type: ignore[override]
        return self.game.perfect_information

    @property
    def dataset(self) -> DatasetGame | None:
        return self.game if isinstance(self.game, DatasetGame) else None

    def openings(self, split: Split, count: int) -> Iterator[Messages]:
        """Yield the first prompts of the split's first matches."""
        for seed in range(count):
            yield from self.match(split, seed).begin().observations.values()

    def held_out(self, counts: Mapping[Split, int]) -> Iterable[int]:
        """Return the hashes of the prompts that evaluation uses."""
        if self.dataset:
            return self.dataset.rows.held_out()
        return (
            key_of(asked(prompt))
            for split in counts
            for prompt in self.openings(split, counts[split])
        )

    def match(self, split: Split, seed: int) -> Match:
        with self.code.running():
            match = self.game.match(split, seed)
        if not isinstance(match, Match):
            raise self.code.fault(f"returned {match!r:.200} from `match`, not a Match")
        return GuardedMatch(match, self.code, self.game.seats)

    def scored(self, episodes: Sequence[Episode], log: RewardLog) -> list[Episode]:
        if not self.scorers:
            return list(episodes)
        if not self.holds_out_draws or all(episode.split == "train" for episode in episodes):
            return with_scores_from(self.scorers, episodes, log)
        # Many rewards draw one puzzle for each call. Held-out games must each have their own.
        scored = []
        for episode in episodes:
            seed_globals("draw", episode.split, episode.seed)
            scored += with_scores_from(self.scorers, [episode], log)
        return scored

    def demonstration(self, seed: int) -> Messages | None:
        with self.code.running():
            messages = self.game.demonstration(seed)
        if messages is None:
            return scripted_demonstration(self, seed)
        return checked_messages(messages, self.code, None)

    def opponents(self) -> dict[str, Opponent]:
        with self.code.running():
            opponents = dict(self.game.opponents())
        for name, opponent in opponents.items():
            is_plain = re.fullmatch(r"[\w .-]{1,100}", str(name)) and isinstance(name, str)
            if not is_plain or name in _MODELS or not callable(opponent):
                raise self.code.fault(
                    f"must give the opponent {name!r} a function and a plain name"
                )
        guarded = {name: self._guarded_opponent(opponent) for name, opponent in opponents.items()}
        if RANDOM not in guarded and self.lists_its_first_moves:
            guarded[RANDOM] = GuardedMatch.any_choice
        return guarded

    @cached_property
    def lists_its_first_moves(self) -> bool:
        try:
            return not self.dataset and bool(self.match("train", 0).begin().choices)
        except FaultInUserCode:
            if self.seats > 1:  # otherwise the error would wrongly blame missing opponents
                raise
            return False  # the first match that is played reports the fault

    def evaluation_opponents(self) -> list[str]:
        with self.code.running():
            names = list(self.game.evaluation_opponents())
        names = names or [RANDOM] * self.lists_its_first_moves
        if not names or not set(map(str, names)) <= {SELF, *self.opponents()}:
            raise self.code.fault(
                f"names {names!r:.200} for evaluation. A game of several seats needs `choices` "
                "or `opponents`, and `evaluation_opponents` can name only opponents and `self`"
            )
        return names

    def metric_opponents(self) -> list[str]:
        with self.code.running():
            names = list(self.game.metric_opponents())
        if names and (self.seats == 1 or not set(map(str, names)) <= self.opponents().keys()):
            fix = (
                "It has one seat, so return an empty list"
                if self.seats == 1
                else "Use only names from its `opponents`"
            )
            raise self.code.fault(f"names {names!r:.200} in `metric_opponents`. {fix}")
        return names

    def situations(self) -> dict[str, Messages]:
        with self.code.running():
            situations = dict(self.game.situations())
        return {
            name: checked_messages(prompt, self.code, None) for name, prompt in situations.items()
        }

    def policy_metrics(self, probs: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        with self.code.running():
            return {
                str(name): float(value) for name, value in self.game.policy_metrics(probs).items()
            }

    def best_score(self) -> float | None:
        with self.code.running():
            score = self.game.best_score()
        return None if score is None else self.code.number(score, "gave the best score")

    def files(self) -> list[Path]:
        with self.code.running():
            named = (*self.game.files(), *self.code_files)
            return [Path(path).resolve(strict=True) for path in named]

    def remarks(self) -> list[str]:
        with self.code.running():
            remarks = list(map(str, self.game.remarks()))
        return remarks + [_DRAWS] * self.holds_out_draws

    def controls(self) -> list[Control]:
        with self.code.running():
            controls = list(self.game.controls())
        taken = set(_PLAYERS)
        for control in controls:
            is_control = isinstance(control, Control) and isinstance(control.game, Game | None)
            if not is_control or not (control.script or control.game):
                raise self.code.fault(
                    f"gave {control!r:.200}, not a Control with a script or a game"
                )
            # The name becomes part of a file's name.
            if not re.fullmatch(r"[\w .-]{1,100}", str(control.name)) or control.name in taken:
                raise self.code.fault(
                    f"must give the control {control.name!r} a plain, unique name"
                )
            taken.add(control.name)
        return [
            replace(
                control,
                script=self._guarded_script(control.script) if control.script else None,
                game=GuardedGame(game=control.game, code=self.code) if control.game else None,
            )
            for control in controls
        ]

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        copies = [episode_copy(episode) for episode in episodes]
        with self.code.running():  # NaN is allowed here, and stored as null
            return {str(name): float(value) for name, value in self.game.metrics(copies).items()}

    def pictures(self, episodes: Sequence[Episode]) -> dict[str, Picture]:
        copies = [episode_copy(episode) for episode in episodes]
        with self.code.running():
            pictures: dict[str, Picture] = {
                str(title): {
                    str(row): {str(column): float(share) for column, share in shares.items()}
                    for row, shares in picture.items()
                }
                for title, picture in self.game.pictures(copies).items()
            }
        sizes = (
            len(picture) * len(set().union(*picture.values())) for picture in pictures.values()
        )
        if sum(sizes) > MOST_CELLS:
            raise self.code.fault(f"drew pictures of over {MOST_CELLS:,} cells")
        return pictures

    def pose(self, text: str) -> Messages:
        with self.code.running():
            messages = self.game.pose(text)
        return checked_messages(messages, self.code, None)

    def interpret(self, answer: str) -> str:
        with self.code.running(answer):
            return str(self.game.interpret(answer))

    def _guarded_script(self, script: Callable[[Messages], str]) -> Callable[[Messages], str]:
        def answer(messages: Messages) -> str:
            with self.code.running():
                text: object = script(messages)
            if not isinstance(text, str):
                raise self.code.fault(f"has a control that answered {text!r:.200}, not text")
            return text

        return answer

    def _guarded_opponent(self, opponent: Opponent) -> Opponent:
        def move(guarded: GuardedMatch, seat: int, rng: random.Random) -> str:
            with self.code.running():
                text: object = opponent(guarded.match, seat, rng)
            if not isinstance(text, str):
                raise self.code.fault(f"has an opponent that answered {text!r:.200}, not text")
            return text

        return move
