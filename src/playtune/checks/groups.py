"""The watchdog's checks on groups of rollouts.

They compare the raw rewards within each group, because the loss and the gradient do not show
whether GRPO is learning.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from playtune.checks.findings import Findings, sample_answer
from playtune.games.types import MOST_TURNS
from playtune.training.advantages import flat_groups
from playtune.training.rollout import Rollout
from playtune.utils.repetition import ends_in_a_loop

_MOSTLY = 0.9
_MANY_CUT = 0.25
_FEWEST_ANSWERS = 16
_ANSWERS_FOR_A_SHARE = 64
_FEWEST_GROUPS = 16
# In a healthy run, a streak of this many times the mean wait for a useful group has a probability
# of e^-20.
_USUAL_WAITS = 20

Tally = Counter[str]


class AlreadySolved(Exception):
    """Every trial answer of a stage had the game's best score."""


class GroupWatch:
    """Checks that the groups of a GRPO stage give a learning signal.

    A group is `useful` if the rewards alone rank its different answers differently. Penalties,
    bonuses and the KL term also give a gradient, but they never make a group useful. A flat streak
    is a series of groups of which none is useful.
    """

    def __init__(self, findings: Findings, state: dict[str, Any]) -> None:
        self._findings = findings
        self._run: Tally = Counter(state.get("run", {}))
        self._stage: Tally = Counter(state.get("stage", {}))
        self._flat_streak: Tally = Counter(state.get("flat_streak", {}))
        self._latest: Tally = Counter(state.get("latest", {}))
        self._highest_reward: float = state.get("highest_reward", -np.inf)
        self.nothing_left: str | None = state.get("nothing_left")
        self.validation_score: float = state.get("validation_score", -np.inf)
        """The latest validation score of the current stage."""
        self.best_score: float | None = None
        self.responsive: frozenset[str] = frozenset()

    def state_dict(self) -> dict[str, Any]:
        tallies = {
            "run": self._run,
            "stage": self._stage,
            "flat_streak": self._flat_streak,
            "latest": self._latest,
        }
        return {name: dict(tally) for name, tally in tallies.items()} | {
            "highest_reward": self._highest_reward,
            "nothing_left": self.nothing_left,
            "validation_score": self.validation_score,
        }

    def begin_stage(self, first: Rollout, collect: Callable[[int], Rollout]) -> None:
        """Check a stage's first groups, before any update.

        Sampling continues until a group is useful, the answers prove to be empty, or
        `dead_group_limit` is reached.
        """
        self._stage, self._flat_streak, self._highest_reward = Counter(), Counter(), -np.inf
        self.validation_score = -np.inf
        tally, rollout, stage = self._count(first), first, first.stage
        is_wanted = self._findings.wants("flat_reward", "identical_samples", "truncation")
        limit = stage.dead_group_limit if is_wanted else 0
        later = map(collect, itertools.count(1))
        while not tally["useful"] and tally["groups"] < limit and not _are_empty(tally):
            rollout = next(later)
            tally += self._count(rollout)
        self._findings.say(
            f"  First {tally['groups']} groups: "
            f"{tally['valid'] / (tally['moved'] or 1):.0%} valid, "
            f"{tally['distinct'] / tally['groups']:.1f} different answers "
            f"per group of {stage.group_size}, "
            f"rewards differ in {tally['rewards_differ'] / tally['groups']:.0%}"
        )
        if stage.estimator == "aligned" and all(
            len(episode.payoffs) < 2 for episode in first.episodes
        ):
            self._findings.warn(
                "flat_component",
                "Alignment adds nothing to matches of one round. Make the game give payoffs in "
                "each round, or use another estimator.",
            )
        if _are_empty(tally):
            self._findings.report("empty_answers", _empty_answers(tally, rollout))
        elif limit and not tally["useful"]:
            if tally["solved"] == tally["groups"]:
                raise AlreadySolved(f"all {tally['answers']} trial answers have the best score")
            if tally["groups"] >= self._limit(first):
                self._judge_flat_streak(tally, rollout)

    def watch(self, rollout: Rollout) -> None:
        tally = self._count(rollout)
        if tally["useful"]:
            tally["waited"] = self._flat_streak["groups"] + tally["groups"]
        self._flat_streak = Counter() if tally["useful"] else self._flat_streak + tally
        self._stage += tally
        self._run += tally
        if 0 < self._limit(rollout) <= self._flat_streak["groups"]:
            self._judge_flat_streak(self._flat_streak, rollout)
        self._highest_reward = max(self._highest_reward, float(rollout.earned.max()))
        if rollout.stage.end_when_flat and self._is_solved_but_explores(tally, rollout):
            self.nothing_left = "every validation game had the best score"
        if _are_empty(tally):
            self._findings.warn("empty_answers", _empty_answers(tally, rollout))
        elif not self._run["valid"] and 0 < rollout.stage.dead_group_limit <= self._run["groups"]:
            # This does not stop the run, since other rewards may still teach the format.
            self._findings.warn(
                "flat_reward",
                f"None of {self._run['answers']} answers so far was valid. Check the game's "
                f"parser, or add a warm start.\n{sample_answer(rollout.episodes[0])}",
            )
        if count := sum(episode.outgrown for episode in rollout.episodes):
            self._findings.report(
                "outgrown",
                f"{count} of {len(rollout.episodes)} matches were ended because a prompt outgrew "
                f"the context, or a seat took {MOST_TURNS:,} turns. Raise context, or shorten the "
                "game or max_answer_tokens.",
            )
        self._watch_truncation(tally, rollout)
        self._watch_rewards(rollout)

    def _is_solved_but_explores(self, tally: Tally, rollout: Rollout) -> bool:
        """Return whether a stage that chooses among legal moves has solved its game.

        The entropy bonus keeps a few poor moves in play, so such a stage never has a flat streak.
        """
        chooses = any(turn.legal for episode in rollout.episodes for turn in episode.turns)
        is_best = self.best_score is not None and self.validation_score >= self.best_score
        return chooses and is_best and 2 * tally["solved"] > tally["groups"]

    def _limit(self, rollout: Rollout) -> float:
        """Return how many groups make a flat streak. It takes more if useful groups are rare."""
        limit, useful = rollout.stage.dead_group_limit, self._run["useful"]
        usual_wait = self._run["waited"] / useful if useful else 0
        return max(limit, _USUAL_WAITS * usual_wait) if limit else 0

    def _count(self, rollout: Rollout) -> Tally:
        stage, episodes = rollout.stage, rollout.episodes
        scores = np.reshape([episode.score for episode in episodes], rollout.total.shape)
        rewards_differ, scores_differ = ~flat_groups(rollout.earned), ~flat_groups(scores)
        centred = scores - scores.mean(axis=1, keepdims=True)
        agreement = (centred * rollout.earned).sum(axis=1)[rewards_differ & scores_differ]
        turns = [turn for episode in episodes for turn in episode.turns]
        best = np.inf if self.best_score is None else self.best_score
        distinct = np.array(
            [
                len({tuple(turn.answer_ids for turn in episode.turns) for episode in group})
                for group in rollout.groups
            ]
        )
        must_end = stage.mask_truncated is not False
        can_end = [
            not must_end or any(not turn.truncated for episode in group for turn in episode.turns)
            for group in rollout.groups
        ]
        useful = rollout.groups_with_signal() & (distinct > 1) & can_end
        is_solved = (scores >= best).all(axis=1)
        useful |= rollout.groups_with_valued_moves() & ~is_solved
        # A model that wins among legal moves may still lose when it is decoded freely.
        useful |= is_solved & (self.validation_score < best and any(turn.legal for turn in turns))
        counts = {
            "groups": len(scores),
            "answers": len(episodes),
            "moved": sum(bool(episode.turns) for episode in episodes),
            "valid": sum(episode.valid and bool(episode.turns) for episode in episodes),
            "turns": len(turns),
            "cut": sum(turn.truncated for turn in turns),
            "empty": sum(not turn.text.strip() for turn in turns),
            "distinct": distinct.sum(),
            "loops": sum(turn.truncated and ends_in_a_loop(turn.answer_ids) for turn in turns),
            "useful": useful.sum(),
            "solved": is_solved.sum(),
            "rewards_differ": rewards_differ.sum(),
            "groups_differ": not flat_groups(rollout.earned.reshape(1, -1))[0],
            "scores_differ": scores_differ.sum(),
            "compared": len(agreement),
            "agree": (agreement > 0).sum(),
            "unended": sum(turn.truncated for turn in turns) * must_end,
        }
        for name, table in rollout.rewards.items():
            counts[f"varies/{name}"] = (~flat_groups(table)).sum()
        return Counter({name: int(count) for name, count in counts.items()})

    def _judge_flat_streak(self, tally: Tally, rollout: Rollout) -> None:
        stage = rollout.stage
        if tally["solved"] == tally["groups"]:
            solved = f"{tally['answers']} answers in a row had the best score"
            if stage.end_when_flat:
                self.nothing_left = solved
            elif not self._stage["said_solved"]:
                self._stage["said_solved"] = 1
                self._findings.say(f"  Solved: {solved}.")
            return
        check, is_dead, cause = self._diagnose(tally, rollout)
        streak = f"{tally['groups']} groups in a row gave nothing to learn from"
        notify = self._findings.report if is_dead else self._findings.warn
        notify(check, f"{streak}. {cause}\n{sample_answer(rollout.episodes[0])}")
        # Other estimators also learn from how one group's rewards differ from another's.
        is_stuck = stage.learns_within_groups or not tally["groups_differ"]
        if stage.end_when_flat and is_stuck and not is_dead:
            self.nothing_left = streak

    def _diagnose(self, tally: Tally, rollout: Rollout) -> tuple[str, bool, str]:
        """Explain a flat streak.

        Return the check's name, whether the run has failed rather than converged, and the likely
        cause with its remedy.
        """
        has_learned, names = bool(self._run["useful"]), ", ".join(rollout.weights)
        reward = float(rollout.earned.mean())
        advice = (
            "Lower the learning rate." if has_learned else "Add a warm start, or raise sft.steps."
        )
        if _are_empty(tally):
            return "empty_answers", True, f"The answers are empty. {advice}"
        if tally["unended"] > _MOSTLY * tally["turns"] or (
            tally["unended"] and tally["rewards_differ"]
        ):
            symptom = f"{tally['cut']} of {tally['turns']} answers hit the cap."
            return "truncation", True, f"{symptom} {_truncation_advice(tally, rollout)} {advice}"
        is_one_answer = tally["distinct"] == tally["groups"]
        if is_one_answer and not has_learned:
            advice = "Raise grpo.temperature, or shorten the warm start."
            return "identical_samples", True, f"Sampling is effectively greedy. {advice}"
        if not tally["valid"]:
            symptom = f"No answer was valid, and they earned {reward:+.3f}."
            return "flat_reward", True, f"{symptom} Check the game's parser. {advice}"
        ignores_answers = not any(map(self._responds, rollout.weights))
        if tally["scores_differ"] and not is_one_answer:
            with_highest = np.array([[rollout.earned.max(), max(reward, self._highest_reward)]])
            has_fallen = not np.ptp(rollout.earned) and not flat_groups(with_highest)[0]
            symptom = f"Answers with different scores all earn the same ({reward:+.3f} on average)."
            return (
                "flat_reward",
                not has_learned or ignores_answers or has_fallen,
                f"{symptom} Check these rewards: {names}.",
            )
        if has_learned and (is_one_answer or not ignores_answers):
            advice = "If the moves are poor, the diagnosis at the end of the run says why."
            return "identical_samples", False, f"The model has settled on its moves. {advice}"
        return (
            "flat_reward",
            True,
            f"Different answers all earn the same ({reward:+.3f} on average) from {names}. If the "
            "task is too hard, add a warm start or partial credit. If successes are only rare, "
            "raise grpo.dead_group_limit. If the task is solved, give the game a `best_score`.",
        )

    def _responds(self, reward: str) -> bool:
        return reward in self.responsive or bool(self._run[f"varies/{reward}"])

    def _watch_truncation(self, step: Tally, rollout: Rollout) -> None:
        """Warn if many recent answers were cut off. Answers can grow long late in a stage."""
        self._latest += Counter(answers=step["turns"], cut=step["cut"], loops=step["loops"])
        if self._latest["answers"] < _ANSWERS_FOR_A_SHARE:
            return
        tally, self._latest = self._latest, Counter()
        if step["unended"] and (share := tally["cut"] / tally["answers"]) > _MANY_CUT:
            cut = [turn for episode in rollout.episodes for turn in episode.turns if turn.truncated]
            example = max(
                cut, key=lambda turn: ends_in_a_loop(turn.answer_ids) == _mostly_loop(tally)
            )
            self._findings.warn(
                "truncation",
                f"{share:.0%} of answers hit the cap. {_truncation_advice(tally, rollout)}\n"
                f"One of them ends: {example.text[-300:]!r}",
            )

    def _watch_rewards(self, rollout: Rollout) -> None:
        tally = self._stage
        idle = [name for name in rollout.weights if not self._responds(name)]
        if idle and tally["useful"] >= min(_FEWEST_GROUPS, rollout.stage.groups * 2):
            self._findings.report(
                "flat_component",
                f"{', '.join(idle)} gave one value to all the answers of each group, and to the "
                "trial answers, so it has given no learning signal. Check that it reads the "
                "answer.",
            )
        # The threshold is 60%, and at least four standard deviations below the 80% agreement of a
        # noisy but correct reward.
        count, agree = tally["compared"], tally["agree"]
        if count >= 8 and agree < min(0.6 * count, 0.8 * count - 4 * (0.16 * count) ** 0.5):
            self._findings.report(
                "reward_hacking",
                f"The rewards favour the better-playing answers in only {agree} of {count} groups, "
                "so they can rise while the game's score does not. Check "
                f"{', '.join(rollout.weights)}, and judge the run by its verdict.",
            )


def _mostly_loop(tally: Tally) -> bool:
    return 2 * tally["loops"] > tally["cut"]


def _truncation_advice(tally: Tally, rollout: Rollout) -> str:
    if not _mostly_loop(tally):
        return "They do not repeat themselves, so the cap is too low. Raise max_answer_tokens."
    advice = (
        "Remove mask_truncated, which excludes them from the loss."
        if rollout.stage.mask_truncated
        else "They are ranked last in their groups. If they persist, use smaller updates."
    )
    return f"Most of them loop, so a higher cap will not help. {advice}"


def _are_empty(tally: Tally) -> bool:
    return tally["turns"] >= _FEWEST_ANSWERS and tally["empty"] > _MOSTLY * tally["turns"]


def _empty_answers(tally: Tally, rollout: Rollout) -> str:
    turn = next(turn for episode in rollout.episodes for turn in episode.turns)
    return (
        f"{tally['empty']} of {tally['turns']} answers are empty. The last message ends with "
        f"{turn.messages[-1]['content'][-80:]!r}. Check that it asks for an answer. Also check the "
        "model's chat template and end tokens, or add a warm start."
    )
