"""Checks that a game follows the rules that training relies on, and fuzzes it with odd answers."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from playtune.games.loop import (
    Decision,
    Player,
    ScriptedPlayer,
    Table,
    play,
    play_seated,
    scripted_players,
)
from playtune.games.random_play import RandomPlay
from playtune.games.rewards import Reward
from playtune.games.types import MOST_TURNS, RANDOM, Episode, Game, Turn
from playtune.games.visits import visits_in
from playtune.utils.errors import FaultInUserCode

_SEEDS = range(6)
_JUNK_SEEDS = range(32)
_VISITS, _COPIES = 24, 8
# These often break parsers: delimiters, extreme numbers, and look-alike or invisible characters.
_PIECES = (
    *"{}[]()<>\"',:\\%$ \n\t\r\0\x1b-+.e0",
    *("NaN", "Infinity", "-Infinity", "null", "true", "-0.0", "1e999", "1e-999", "5e-324", "1e308"),
    *("9" * 5000, "0x10", "1_0", "1/0", "\\u0000", "\\ud800", "{0}", "%s", "{}", "[]", '""'),
    *"\u00b2\u0663\uff11\u00bd\u2212\u0130\u00df\u202e\u2028\ufeff\ufffd\u0301\U0001f600",
)
_WORD = re.compile(r"\d+(?:\.\d+)?|\w+|.", re.DOTALL)
_LONGEST = 60_000


def check_conformance(game: Game) -> Iterator[str]:
    """Yield a description of each check that passes, and raise at the first failure.

    `game` must be a guarded game.
    """
    scripts = scripted_players(game, list(game.opponents()))
    if game.seats > 1:
        game.evaluation_opponents()
    odd = odd_player(game, seed=0, longest=2000)
    for junk in (ScriptedPlayer(lambda _: ""), odd):
        _play(game, _JUNK_SEEDS, junk)
    yield "matches end, whatever junk the players write"
    if RANDOM in scripts:
        yield from _check_choices(game)
    for name, script in scripts.items():
        for episode in (played for match in _play(game, _SEEDS, script) for played in match):
            if not episode.valid:
                raise FaultInUserCode(
                    f"The game rejects a move of its own opponent {name}: "
                    f"{episode.action or repr(episode.text)}"
                )
    if scripts:
        yield f"the moves of {', '.join(scripts)} are valid"
    for player in (*scripts.values(), odd):
        _check_repeatable(game, player)
    yield "a seed and the same moves give the same match, alone or beside others"


def _check_choices(game: Game) -> Iterator[str]:
    player = _Exploring(RandomPlay.of(game))
    _play(game, _SEEDS[:1], player)
    if player.listed:
        matches = _play(game, _JUNK_SEEDS, player.play)
        for episode in (played for match in matches for played in match):
            if not episode.valid:
                raise FaultInUserCode(
                    f"The game rejects {episode.text!r:.200} or an earlier move, although each was "
                    f"one of its own `choices`. {episode.action}".rstrip()
                )
        yield "the moves that it lists are valid"
    if player.copied:
        _check_repeatable(game, player, ". A copy from `copy` must share nothing with its match")
        _check_copies_go_on(game, player.play)
        yield "a copy continues like its match, and leaves the match unchanged"


def _check_copies_go_on(game: Game, play: RandomPlay) -> None:
    """Check that a copy of a match continues like the original after the same move.

    Chance can make one copy differ. So the check fails only if, in most of the positions tried, the
    copies all agree with each other and differ from the original.
    """
    matches, rng = _play(game, _SEEDS, play), random.Random(0)
    visits = [visit for match in matches for visit in visits_in(game, match, range(game.seats))]
    mismatches = 0
    for visit in (tried := rng.sample(visits, min(len(visits), _VISITS))):
        copies = [visit.table.copy(random.Random(seed)) for seed in range(_COPIES)]
        moves, results = play.turns(visit.table, rng), []
        for table in filter(None, [visit.replayed(), *copies]):
            table.advance(moves)
            scores = {seat: outcome.score for seat, outcome in table.step.outcomes.items()}
            results.append((table.step.observations, scores))
        original, *others = results
        mismatches += original not in others and all(other == others[0] for other in others)
    if mismatches > len(tried) / 2:
        raise FaultInUserCode(
            "After the same move, a copy from `copy` continues differently from its match. Copy "
            "all of the match's state."
        )


@dataclass
class _Exploring:
    """A random player that takes a step in a copy of the match before each of its moves."""

    play: RandomPlay
    listed: bool = False
    copied: bool = False

    def answer(self, decisions: Sequence[Decision]) -> Sequence[Turn | None]:
        for decision in decisions:
            self.listed |= bool(decision.choices)
            if table := _place(decision)[0].copy(rng := random.Random(decision.seed + 1)):
                self.copied = True
                table.advance(self.play.turns(table, rng))
        return self.play.answer(decisions)


def _check_repeatable(game: Game, player: Player, extra_advice: str = "") -> None:
    together = _play(game, _SEEDS, player)
    for seed in reversed(_SEEDS):
        [alone] = _play(game, [seed], _Repeating(together[seed]))
        for first, second in zip(together[seed], alone, strict=True):
            for part in ("turns", "payoffs", "score", "valid"):
                if getattr(first, part) != getattr(second, part):
                    what = "observations" if part == "turns" else part
                    raise FaultInUserCode(
                        f"Match {seed} was played twice with the same moves, and its {what} "
                        "differed. Give each match its own random.Random(seed), and share no "
                        f"mutable state between matches{extra_advice}."
                    )


def _play(game: Game, seeds: Sequence[int], player: Player) -> list[list[Episode]]:
    return play_seated(game, "train", seeds, [[_Impatient(player)] * game.seats] * len(seeds), 0)


def _place(decision: Decision) -> tuple[Table, int]:
    """Return a decision's table, and the number of turns that its seat has taken."""
    assert decision.table
    return decision.table, len(decision.table.turns[decision.seat])


@dataclass(frozen=True)
class _Impatient:
    """A wrapper around a player that raises an error if a match does not end."""

    player: Player

    def answer(self, decisions: Sequence[Decision]) -> Sequence[Turn | None]:
        table, number = _place(decisions[0])
        if number >= MOST_TURNS:
            raise FaultInUserCode(
                f"A match has not ended after {MOST_TURNS:,} turns, the last of them "
                f"{table.turns[decisions[0].seat][-1].text!r:.200}. A model may never find a legal "
                "move, so let an invalid one forfeit, or count as some default."
            )
        return self.player.answer(decisions)


@dataclass(frozen=True)
class _Repeating:
    """A player that repeats the answers of earlier episodes."""

    episodes: Sequence[Episode]

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        return [Turn(decision.messages, self._text(decision)) for decision in decisions]

    def _text(self, decision: Decision) -> str:
        turns, (_, number) = self.episodes[decision.seat].turns, _place(decision)
        return turns[number].text if number < len(turns) else ""


def fuzz(game: Game, rewards: Sequence[Reward], seed: int, count: int) -> list[Episode]:
    """Play matches with odd answers, and call the rewards on them.

    `game` must be a guarded game, so that an error quotes the answer that caused it.
    """
    seeds = range(seed * count, (seed + 1) * count)
    episodes = play(game, "train", seeds, [odd_player(game, seed)] * game.seats, seed)
    for reward in rewards:
        reward(episodes)
    return episodes


def odd_player(game: Game, seed: int, longest: int = _LONGEST) -> ScriptedPlayer:
    rng = random.Random(seed)
    taught = (
        message for index in range(16) for message in game.demonstration(16 * seed + index) or ()
    )
    examples = [turn["content"] for turn in taught if turn["role"] == "assistant"] or [""]
    return ScriptedPlayer(lambda seen: _odd_answer(rng, examples, seen[-1]["content"])[:longest])


def _odd_answer(rng: random.Random, examples: Sequence[str], prompt: str) -> str:
    """Return a slightly damaged answer or prompt. Near misses reach deepest into a parser."""
    words = _WORD.findall(rng.choices([rng.choice(examples), prompt, ""], [8, 1, 1])[0])
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3, 10])):
        numbers = [index for index, word in enumerate(words) if word[:1].isdigit()]
        aimed = numbers and rng.random() < 0.4
        start = rng.choice(numbers) if aimed else rng.randint(0, len(words))
        stop = start + (1 if aimed else rng.choice([0, 1, 1, 5, len(words)]))
        words[start:stop] = rng.choice(
            [
                [],
                [rng.choice(_PIECES)],
                [rng.choice(_PIECES) * rng.choice([2, 3000])],
                [repr(rng.choice([-1, 1]) * 10 ** rng.uniform(-4, 2))],
                ["".join(words[start:stop])[:_LONGEST] * rng.choice([2, 50])],
                _WORD.findall(rng.choice(examples))[start:],
            ]
        )
    return "".join(words)[:_LONGEST]
