"""Tests the game and its rewards on good, empty and junk answers, without a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from playtune.checks.findings import Findings, sample_answer
from playtune.config.settings import SFT
from playtune.data.traces import REASONING, Trace
from playtune.games.loop import (
    Decision,
    Player,
    ScriptedPlayer,
    play_fixed,
    scripted_players,
)
from playtune.games.types import RANDOM, Episode, Game, Messages, Split, Turn
from playtune.models.chat import Chat
from playtune.models.templates import END_OF_THINKING
from playtune.plan import PlannedStage
from playtune.training.advantages import flat_groups

_MATCHES = 8
_MOST_REPEATS = 50
_TRACES = 256
_MATCHES_A_TRACE = 3
_SHOWN_LEAKS = 20
_BAD_ANSWERS = {"An empty answer": "", "Junk": 'zq} {"x": [1e9, \u00e9 </end> ...'}


@dataclass(frozen=True)
class Probed:
    """The results of probing a stage's game, which later checks use."""

    conversations: list[list[Messages]] = field(default_factory=list)
    """For each match, the prompt that the model gets at each of its turns."""
    responsive: frozenset[str] = frozenset()
    """The names of the rewards that gave different values to different answers."""


def probe_stage(planned: PlannedStage, chat: Chat, findings: Findings) -> Probed:
    game = planned.game
    played = {
        name: episodes
        for name, text in _BAD_ANSWERS.items()
        if (episodes := _recite(game, "train", range(_MATCHES), _Reciting(chat, [], text)))
    }
    good = _teachers_episodes(game, chat)
    if not (rows := [*played.values(), *([good] if good else [])]):
        return Probed()
    conversations = [[turn.messages for turn in episode.turns] for episode in rows[-1]]
    if not planned.rewards:
        return Probed(conversations)
    # Order the episodes by group, as a training step does when it calls a reward.
    episodes = [episode for group in zip(*rows, strict=True) for episode in group]
    tables = {
        reward.name: np.reshape(reward(episodes), (_MATCHES, -1)) for reward in planned.rewards
    }
    means = np.nansum(
        [reward.weight * tables[reward.name] for reward in planned.rewards], axis=0
    ).mean(0)
    for (name, bad), mean_reward in zip(played.items(), means, strict=False):
        plays_worse = sum(episode.score for episode in bad) < sum(episode.score for episode in good)
        if good and plays_worse and mean_reward >= means[-1]:
            findings.report(
                "reward_hacking",
                f"{name} earns as much as the teacher's answer ({mean_reward:+.3f} against "
                f"{means[-1]:+.3f}) from {', '.join(tables)}, though it plays worse. "
                "Give invalid answers the lowest reward.",
            )
    responsive = (name for name, table in tables.items() if not flat_groups(table).all())
    return Probed(conversations, frozenset(responsive))


def probe_evaluation(game: Game) -> None:
    """Call the game's evaluation code, so that its errors appear before training and not after."""
    game.metric_opponents()
    for control in game.controls():
        if control.script:
            play_fixed(
                control.game or game, "validation", range(2), [ScriptedPlayer(control.script)], 0
            )
        elif control.game:
            _recite(control.game, "validation", range(2), _Reciting(None, [], ""))
    if episodes := _recite(game, "validation", range(2), _Reciting(None, [], "")):
        game.metrics(episodes)
        game.pictures(episodes)
    if situations := game.situations():
        game.policy_metrics({name: {"": 1.0} for name in situations})


def probe_traces(game: Game, traces: Sequence[Trace], chat: Chat, findings: Findings) -> None:
    """Report the traces whose answers the game rejects.

    A trace does not record which match it comes from, so its answer is tried in several matches.
    """
    distinct = {
        trace.origin: trace.content for trace in traces if not isinstance(trace.content, str)
    }
    tried = list(distinct.items())[:_TRACES]
    rejected = []
    for origin, messages in tried:
        answer = chat.as_sampled(messages[-1]["content"])
        for seed in range(_MATCHES_A_TRACE):
            episodes = _recite(game, "train", [seed], _Reciting(chat, [], answer))
            if not episodes or episodes[0].valid or len(episodes[0].turns) > 1:
                break
        else:
            rejected.append((origin, episodes[0]))
    if rejected:
        findings.report(
            "rejected_traces",
            f"The game rejects the answers of {len(rejected)} of {len(tried)} traces tried, such "
            f"as {rejected[0][0]}. The warm start would teach them.\n"
            f"{sample_answer(rejected[0][1])}",
        )


def check_warm_start(planned: PlannedStage, adapter: str | None, findings: Findings) -> None:
    stage = planned.stage
    if not isinstance(stage, SFT):
        return
    if adapter:
        findings.report(
            "warm_start",
            f"{stage.name} is a warm start, and may wipe what {adapter} has learned. To continue "
            "from that adapter without SFT, pass --skip-sft. To give a run more steps, pass "
            "--resume --steps N.",
        )
    if leaked := planned.leaked:
        lines = [f"{origin} ({split})" for origin, split in leaked.items()]
        more = [f"and {len(lines) - _SHOWN_LEAKS:,} more"] * (len(lines) > _SHOWN_LEAKS)
        fate = (
            "are trained on, so the verdict proves little" if stage.keep_leaked else "are left out"
        )
        heading = f"{len(leaked):,} traces hold a held-out question, and {fate}:"
        findings.report("leaked_traces", "\n".join([heading, *lines[:_SHOWN_LEAKS], *more]))


def check_reasoning(planned: PlannedStage, findings: Findings) -> None:
    contents = [trace.content for trace in planned.traces]
    texts = (content if isinstance(content, str) else repr(content) for content in contents)
    if contents and not any(REASONING in text or END_OF_THINKING in text for text in texts):
        findings.report(
            "warm_start",
            f"No trace of {planned.stage.name} has reasoning, so it teaches the model to skip "
            f"its thinking. Give traces with `{REASONING}`, or pass --skip-sft.",
        )


def _teachers_episodes(game: Game, chat: Chat) -> list[Episode]:
    if RANDOM in game.opponents():
        script = scripted_players(game, [RANDOM])[RANDOM]
        played = play_fixed(game, "train", range(_MATCHES), [script], 0)
        return [
            replace(episode, turns=tuple(_as_if_sampled(turn, chat) for turn in episode.turns))
            for episode in played
        ]
    episodes = []
    for seed in range(_MATCHES):
        demonstration = game.demonstration(seed) or ()
        answers = [
            chat.as_sampled(message["content"])
            for message in demonstration
            if message["role"] == "assistant"
        ]
        if not answers:
            return []
        episodes += _recite(game, "train", [seed], _Reciting(chat, answers, answers[-1]))
    return episodes if len(episodes) == _MATCHES else []


def _recite(game: Game, split: Split, seeds: Sequence[int], player: Player) -> list[Episode]:
    """Play the matches with a scripted player.

    Return no episodes if the game keeps asking for answers, as it may after an illegal move.
    """
    try:
        return play_fixed(game, split, seeds, [player], 0)
    except _Endless:
        return []


class _Endless(Exception):
    pass


@dataclass
class _Reciting:
    """A player that gives its answers in order, and then keeps repeating `last`.

    With a `chat`, its turns include token ids, since rewards may read them.
    """

    chat: Chat | None
    answers: list[str]
    last: str
    repeats: int = 0

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        self.repeats += not self.answers
        if self.repeats > _MOST_REPEATS:
            raise _Endless
        text = self.answers.pop(0) if self.answers else self.last
        make = self.chat.turn if self.chat else Turn
        return [make(decision.messages, text) for decision in decisions]


def _as_if_sampled(turn: Turn, chat: Chat) -> Turn:
    return replace(chat.turn(turn.messages, chat.as_sampled(turn.text)), round=turn.round)
