"""Runs the final evaluation, stores its games, and prints the result."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import is_
from typing import Any, NamedTuple

from playtune.checks.findings import Findings
from playtune.config.settings import LOADED
from playtune.diagnosis.causes import add_diagnosis
from playtune.diagnosis.evidence import read_evidence
from playtune.distillation.holdout import closeness, measure_distance
from playtune.distillation.teachers import Teacher
from playtune.evaluation.controls import BEST_OF_START, NAMES, with_legal_games
from playtune.evaluation.holdout import Games, Playing, play_baseline, play_best_answers, play_final
from playtune.evaluation.played import as_record, unit_of
from playtune.evaluation.results import GREEDY_START, FinalResult, Probs, compare
from playtune.evaluation.seen import met_in_training, prompts_met
from playtune.evaluation.stored import earlier_scores
from playtune.evaluation.table import describe_diagnosis, final_table
from playtune.evaluation.verdict import judge
from playtune.games.answers import is_right
from playtune.games.guarded import GuardedGame
from playtune.games.types import EXPERT, Episode, Game, Picture
from playtune.models.backends.base import Backend
from playtune.models.weights import Seats, Weights, adapter_distance
from playtune.plan import Plan
from playtune.rows.columns import answer_in
from playtune.storage.directory import RunDirectory
from playtune.utils.errors import TrainingStopped

_SHOWN = ("start", "model")

Players = dict[str, list[Episode]]
Right = dict[str, list[bool | None]]


class Earlier(NamedTuple):
    """The earlier models and results that the final evaluation needs."""

    start: Weights | Backend | None = None
    """The starting point: adapter weights, or a backend that holds a different model.

    A served model has none, so it is its own starting point.
    """
    loaded: Sequence[Weights] = ()
    teacher: Teacher | None = None
    verdicts: int = 0
    """How many verdicts the run has had on these games."""
    rolled_back: Sequence[str] = ()
    """The names of the stages that were rolled back."""
    ranges: Mapping[str, Sequence[float]] = {}
    """The score ranges of a run that is evaluated again, keyed by a mixture's game or by ""."""


@dataclass(frozen=True)
class FinalEvaluation:
    backend: Playing
    plan: Plan
    seats: Seats
    earlier: Earlier
    directory: RunDirectory
    findings: Findings

    def run(self) -> dict[str, Any]:
        """Play the final games, and return the evaluation's entries for summary.json."""
        pictures: dict[str, dict[str, Picture]] = defaultdict(dict)
        results, say = {}, self.directory.say
        for name, game in self.plan.game.members.items():
            of = f" of {name}" if name else ""
            say(f"\nPlaying {self.backend.spec.games_in('final')} final games{of}")
            results[name] = final, players = self._evaluate_game(name, game)
            for player in _SHOWN:
                for title, picture in game.pictures(players[player]).items():
                    pictures[title + of][player] = picture
        if not self.plan.game.single:
            final = self._combine_games({str(name): results[name] for name in results})
        say(f"\n{final_table(final)}")
        if final["diagnosis"]:
            say(f"\n{describe_diagnosis(final['diagnosis'])}")
        return {"final": final, "verdict": final["verdict"], "pictures": dict(pictures)}

    def _combine_games(self, results: dict[str, tuple[FinalResult, Players]]) -> FinalResult:
        """Combine the results of a mixture's games.

        The figures cover all games together, but the verdict is derived from each game's verdict.
        """
        players = {
            name: [episode for _, by_player in results.values() for episode in by_player[name]]
            for name in _SHOWN
        }
        final = self._compared(self.plan.game, players)
        final["games"] = {name: result for name, (result, _) in results.items()}
        for name, result in final["games"].items():
            result["trained"] = name in self.plan.trained_games
        judge(final)
        add_diagnosis(final, read_evidence(self.directory.path, self.plan))
        return final

    def _evaluate_game(self, member: str | None, game: GuardedGame) -> tuple[FinalResult, Players]:
        players, (_, probs, for_metrics), ties = self._play(game)
        right = _right_answers(game, players)
        for name, episodes in players.items():
            if member:
                players[name] = episodes = [of_member(member, episode) for episode in episodes]
            is_shown = name in _SHOWN and member in self.plan.trained_games
            rewards = self._rewards(episodes) if is_shown else {}
            extras = {"right": right[name]} if right else None
            self.directory.add_episodes(f"final_{name}", episodes, rewards, extras)
        # A game's control that replaces a built-in control is required, as the built-in one is.
        optional = [
            control.name
            for control in game.controls()
            if not control.required and control.name not in NAMES
        ]
        optional += [EXPERT] * all(control.name != EXPERT for control in game.controls())
        final = self._compared(
            game,
            players,
            ["teacher", *optional, *[BEST_OF_START] * game.holds_out_draws],
            probs,
            right,
            member,
        )
        if for_metrics:
            final["metrics"] |= game.metrics([*players["model"], *for_metrics])
        final["no_legal_move"] = ties
        if game.holds_out_draws:
            final["held_out"] = "draws"
        elif game.closed and not member:
            final["prompts_met"] = prompts_met(self.directory.path)
        start, teacher = self.earlier.start, self.earlier.teacher
        if teacher and isinstance(self.backend, Backend) and not isinstance(start, Backend):
            before, after = (
                measure_distance(self.backend, weights, teacher, game, "final")
                for weights in (start, None)
            )
            final["metrics"] |= before.metrics("_start") | after.metrics()
            final["reverse_kl"] = closeness(before, after)
        if not game.has_own_score:
            final["scored_by"] = [reward.name for reward in game.scorers]
        judge(final)
        evidence = read_evidence(self.directory.path, self.plan, member, self.earlier.rolled_back)
        add_diagnosis(final, evidence)
        return final, players

    def _compared(
        self,
        game: Game,
        players: Players,
        optional: Sequence[str] = (),
        probs: Probs | None = None,
        right: Right | None = None,
        member: str | None = None,
    ) -> FinalResult:
        run, looks = self.directory.path, self.earlier.verdicts + 1
        met = met_in_training(run, map(as_record, players["model"]))
        scores = earlier_scores(run, self.plan.settings, member)
        scores.update(self.earlier.ranges.get(member or "", ()))
        return compare(game, players, optional, probs, met, looks, right, scores)

    def _play(self, game: GuardedGame) -> tuple[Players, Games, dict[str, int]]:
        """Play the final games with every player.

        Return each player's episodes, all games of the trained model, and how many games each
        control was given as ties because it had no legal move.
        """
        playing = play_final(
            self.backend, game, game.controls(), by_seat(self.seats), game.holds_out_draws
        )
        by_player = dict(self._announced(playing))
        model = (played := by_player.pop("model")).episodes
        earlier = {
            name: games.episodes
            for name, games in self._announced(self._earlier_models(game, played))
        }
        controls = {
            name: with_legal_games(games.episodes, earlier["start"], model)
            for name, games in by_player.items()
        }
        ties = {name: sum(map(is_, games, model)) for name, games in controls.items()}
        players = {"model": model, **earlier, **controls}
        return players, played, {name: count for name, count in ties.items() if count}

    def _announced(self, players: Iterator[tuple[str, Games]]) -> Iterator[tuple[str, Games]]:
        for name, games in players:
            self.directory.say(f"  {name} has played")
            yield name, games

    def _earlier_models(self, game: GuardedGame, model: Games) -> Iterator[tuple[str, Games]]:
        if not isinstance(self.backend, Backend):
            yield "start", model
            return
        start, loaded, teacher, *_ = self.earlier
        backend, weights = (start, None) if isinstance(start, Backend) else (self.backend, start)
        yield "start", (before := play_baseline(backend, [weights], game))
        loaded_player = {LOADED: list(loaded)} if loaded and weights else {}
        for name, adapters in {**loaded_player, "base": [backend.base_weights]}.items():
            differs = weights and any(adapter_distance(weights, adapter) for adapter in adapters)
            yield name, play_baseline(backend, adapters, game) if differs else before
        # An opponent can exploit a fixed answer, so sampling is part of good play. The greedy
        # baseline is therefore only for games of one seat.
        if game.seats == 1 and backend.spec.eval_temperature:
            yield GREEDY_START, play_baseline(backend, [weights], game, temperature=0)
        if game.holds_out_draws:
            yield BEST_OF_START, play_best_answers(self.backend, game, before.episodes)
        if teacher:
            yield "teacher", play_baseline(teacher.backend, [teacher.weights], game)

    def _rewards(self, episodes: list[Episode]) -> dict[str, list[float]]:
        """Score the episodes with the rewards of the last stage that has any, for the report.

        Judges are skipped. A reward may fail on the final games, which the check `failed_reward`
        reports.
        """
        rewards = [
            planned.rewards
            for planned in self.plan.stages
            if planned.rewards and planned.stage.steps
        ]
        values, failures = {}, []
        for reward in (
            reward for reward in (rewards[-1] if rewards else ()) if not reward.is_judge
        ):
            try:
                values[reward.name] = reward(episodes)
            except TrainingStopped as failure:
                failures.append(f"{reward.name} failed on the final games: {failure}")
        if failures:
            message = "\n".join([*failures, "The verdict does not depend on the rewards."])
            self.findings.report("failed_reward", message)
        return values


def _right_answers(game: GuardedGame, players: Players) -> Right | None:
    """Grade each player against a dataset's answers. Return None if no answer can be read.

    An answer that is the same in every row is only a placeholder, as many notebooks have.
    """

    def graded(episode: Episode) -> bool | None:
        with suppress(ValueError):
            return is_right(episode)
        return None

    if (
        not game.dataset
        or len({repr(answer_in(episode.columns)) for episode in players["model"]}) < 2
    ):
        return None
    right = {name: list(map(graded, episodes)) for name, episodes in players.items()}
    return right if any(mark is not None for mark in right["model"]) else None


def of_member(name: str, episode: Episode) -> Episode:
    return replace(episode, game=name, unit=f"{name}: {unit_of(episode)}")


def by_seat(seats: Seats) -> list[Weights | None]:
    return [None, *seats.values()]
