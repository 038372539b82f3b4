"""Whether a game keeps the promises that training rests on. `check GAME` and the preflight ask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from playtune.errors import FaultInUserCode
from playtune.games.fuzzing import odd_player
from playtune.games.loop import Decision, Player, ScriptedPlayer, Table, play_seated
from playtune.games.matchups import scripted_players
from playtune.games.types import Episode, Game, Turn

MOST_TURNS = 1000
_SEEDS = range(6)
_JUNK_MATCHES = 32


def check_conformance(game: Game) -> Iterator[str]:
    """Yields what has passed, and raises at the first fault. Give it a guarded game."""
    scripts = scripted_players(game, list(game.opponents()))
    if game.seats > 1:
        game.evaluation_opponents()
    odd = odd_player(game, seed=0, longest=2000)
    for junk in (ScriptedPlayer(lambda _: ""), odd):
        _play(game, range(_JUNK_MATCHES), junk)
    yield "matches end, whatever junk the players write"
    for name, script in scripts.items():
        for episode in (each for match in _play(game, _SEEDS, script) for each in match):
            if not episode.valid:
                raise FaultInUserCode(
                    f"The game rejects a move of its own opponent {name}: {episode.action}"
                )
    if scripts:
        yield f"the moves of {', '.join(scripts)} are valid"
    for player in (*scripts.values(), odd):
        _check_repeatable(game, player)
    yield "a seed and the same moves give the same match, alone or beside others"


def _check_repeatable(game: Game, player: Player) -> None:
    together = _play(game, _SEEDS, player)
    for seed in reversed(_SEEDS):
        [alone] = _play(game, [seed], _Repeating(together[seed]))
        for first, second in zip(together[seed], alone, strict=True):
            for part in ("turns", "payoffs", "score", "valid"):
                if getattr(first, part) != getattr(second, part):
                    what = "observations" if part == "turns" else part
                    raise FaultInUserCode(
                        f"Match {seed} was played twice with the same moves, and its {what} "
                        "differed. Give each match a random.Random(seed) of its own, and let "
                        "matches share nothing that changes."
                    )


def _play(game: Game, seeds: Sequence[int], player: Player) -> list[list[Episode]]:
    return play_seated(game, "train", seeds, [[_Impatient(player)] * game.seats] * len(seeds), 0)


def _place(decision: Decision) -> tuple[Table, int]:
    assert decision.table
    return decision.table, len(decision.table.turns[decision.seat])


@dataclass(frozen=True)
class _Impatient:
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
    episodes: Sequence[Episode]

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        return [Turn(each.messages, self._text(each)) for each in decisions]

    def _text(self, decision: Decision) -> str:
        turns, (_, number) = self.episodes[decision.seat].turns, _place(decision)
        return turns[number].text if number < len(turns) else ""
