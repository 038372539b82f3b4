"""The controls that every game gets, so that a constant or a format cannot pass for skill.

A control never loses by an illegal move. If the game refuses a move, the match is replayed with the
control's next choice in its place.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from playtune.games.answers import form_of, written_answer
from playtune.games.loop import Decision, Player, scripted_players
from playtune.games.types import RANDOM, Control, Episode, Game, Turn
from playtune.utils.seeds import derive_seed

NAMES = BEST_CONSTANT, SHUFFLED_ANSWERS, RANDOM_PLAY = (
    "best_constant",
    "shuffled_answers",
    "random_play",
)
# These take their place where the prompts are few, so that one good answer is the aim.
NO_ATTEMPT, BEST_OF_START = "no_attempt", "best_of_start"
NO_ATTEMPT_TEXT = "I cannot do this."
_CANDIDATES = 4  # This many constants come from the model, and as many from the teacher.
_DEMONSTRATIONS = 64
_MOST_RETRIES = 200
_MOST_MORE_CALLS = 8  # A replayed answer could otherwise call the user's tool endlessly.
_MOST_CHOICES = 16  # This many of the model's answers are tried for one turn.
_RANKED = 5  # The search for the best order of preference ranks this many answers.
_MOST_REPLAYS = 64  # This limit is for one match.

Play = Callable[[Player, Sequence[int]], list[Episode]]
"""A function that plays the final games that have the given seeds."""


class Controls:
    """Plays the controls on the same games as the `model`, reusing its answers.

    The controls generate no tokens. `as_turn` makes a teacher's answer look sampled, since a
    dataset's score may count its tokens.
    """

    def __init__(
        self,
        game: Game,
        model: Sequence[Episode],
        as_turn: Callable[[str], Turn] = lambda text: Turn([], text),
    ) -> None:
        self._model, self._seeds = model, [episode.seed for episode in model]
        self._as_turn = as_turn
        self._spare = [turn for episode in model for turn in episode.turns] or [Turn([], "")]
        said = {turn.text: turn for turn in self._spare}
        constants = [said.get(text) or as_turn(text) for text in _likely_constants(game, model)]
        self._constants = constants or self._spare[:1]
        self._legal = [turn for episode in model if episode.valid for turn in episode.turns]
        commonest = Counter(turn.text for turn in self._legal).most_common(_MOST_CHOICES)
        self._by_frequency = [said[text] for text, _ in commonest]
        has_random = RANDOM in game.opponents()
        self._random = [scripted_players(game, [RANDOM])[RANDOM]] if has_random else []

    def of_the_library(
        self, game_controls: Collection[Control], play: Play, holds_out_draws: bool = False
    ) -> Iterator[tuple[str, list[Episode]]]:
        """Play the built-in controls, except those that the game's own controls replace."""
        names = {control.name for control in game_controls}
        if holds_out_draws:
            if NO_ATTEMPT not in names:
                yield NO_ATTEMPT, play(_Guessing([self._as_turn(NO_ATTEMPT_TEXT)]), self._seeds)
            return
        if BEST_CONSTANT not in names:
            yield BEST_CONSTANT, self._best_preference(play)
        if SHUFFLED_ANSWERS not in names and not any(
            control.game and control.required for control in game_controls
        ):
            yield (
                SHUFFLED_ANSWERS,
                self.legally(_Replaying(_passed_on(self._model), self._spare), play),
            )
        if RANDOM_PLAY not in names and self._random:
            yield RANDOM_PLAY, self.legally(self._random[0], play)

    def legally(self, player: Player, play: Play) -> list[Episode]:
        """Play a script, and replace each move that the game refuses with a legal guess."""
        guesses = [_Guessing(self._legal, draw) for draw in range(_MOST_CHOICES) if self._legal]
        return self._first_legal([player, *(self._random or guesses)], play)[0]

    def _best_preference(self, play: Play) -> list[Episode]:
        """Play the best constant answer. If the game ever refuses it, rank other answers with it.

        The constant is chosen on the games that it is scored on, which only makes it harder to
        beat.
        """

        def best(orders: Iterable[list[Turn]]) -> tuple[list[Turn], list[Episode], bool]:
            tried = ((order, *self._preferring(order, play)) for order in orders)
            return max(tried, key=lambda result: fmean(game.score for game in result[1]))

        order, games, was_refused = best([turn] for turn in self._constants)
        for turn in self._unranked(order)[: _RANKED - 1] if was_refused else ():
            places = reversed(range(len(order) + 1))
            order, new_games, _ = best([*order[:place], turn, *order[place:]] for place in places)
            games = max(
                games, new_games, key=lambda episodes: fmean(game.score for game in episodes)
            )
        return games

    def _unranked(self, order: Sequence[Turn]) -> list[Turn]:
        return [
            turn for turn in self._by_frequency if all(turn.text != ranked.text for ranked in order)
        ]

    def _preferring(self, order: Sequence[Turn], play: Play) -> tuple[list[Episode], bool]:
        """Play the first legal answer in `order`, or else the model's commonest legal answer."""
        longest = max(len(episode.turns) for episode in self._model) or 1
        first = _Replaying([[order[0]] * longest] * len(self._model), self._spare)
        others = (_Guessing([turn]) for turn in (*order[1:], *self._unranked(order)))
        return self._first_legal([first, *others, *self._random], play)

    def _first_legal(self, choices: Sequence[Player], play: Play) -> tuple[list[Episode], bool]:
        """Play each turn's first legal choice. Return the games, and whether any was refused."""
        games: dict[int, Episode] = {}
        player, seeds = _Choosing(choices), self._seeds
        for _ in range(_MOST_REPLAYS):
            games |= zip(seeds, latest := play(player, seeds), strict=True)
            if not (seeds := [game.seed for game in latest if player.reconsiders(game)]):
                break
        # If a match continues after an illegal move, the last move may not be the illegal one.
        legal = [*self._random, _Replaying([game.turns for game in self._model], self._spare)][0]
        stepwise = _TurnByTurn([*choices, legal])
        seeds = [game.seed for game in games.values() if not game.valid and game.turns[1:]]
        seeds = [seed for seed in seeds if self._random or self._model[seed].valid]
        for _ in range(2 * _MOST_REPLAYS):
            if not (latest := play(stepwise, seeds) if seeds else []):
                break
            games |= {game.seed: game for game in latest if game.valid}
            seeds = [game.seed for game in latest if stepwise.reconsiders(game)]
        return list(games.values()), bool(player.refused)


def with_legal_games(
    control: Sequence[Episode], start: Sequence[Episode], model: Sequence[Episode]
) -> list[Episode]:
    """Replace each game in which a control found no legal move.

    The control gets the start's game if that is valid, or else the model's, which makes a tie. A
    replacement never lowers the control's score.
    """
    return [
        next((game for game in games if game.valid and game.score >= games[0].score), games[0])
        for games in zip(control, start, model, strict=True)
    ]


def replaying_the_best(sampled: Sequence[Episode]) -> Player:
    """Return a player that answers each prompt as the best of its episodes did."""
    prompts = [repr(episode.turns[0].messages) for episode in sampled]
    ranked = sorted(
        zip(prompts, sampled, strict=True), key=lambda pair: (pair[1].valid, pair[1].score)
    )
    best = {prompt: episode.turns for prompt, episode in ranked}
    return _Replaying([best[prompt] for prompt in prompts], [Turn([], "")])


def _likely_constants(game: Game, model: Sequence[Episode]) -> list[str]:
    """Return the commonest answers of the model and of the teacher.

    In a game of one turn, the model's answers count as equal if the game read them as one action.
    """
    demonstrations = (game.demonstration(seed) or () for seed in range(_DEMONSTRATIONS))
    ours = [
        (episode.action if episode.action and len(episode.turns) == 1 else turn.text, turn.text)
        for episode in model
        for turn in episode.turns
    ]
    texts = [
        message["content"]
        for messages in demonstrations
        for message in messages
        if message["role"] == "assistant"
    ]
    constants = []
    for pairs in (ours, [(text, text) for text in texts]):
        meanings = Counter(meaning for meaning, _ in pairs).most_common(_CANDIDATES)
        constants += [dict(pairs)[meaning] for meaning, _ in meanings]
    return list(dict.fromkeys(constants))


def _passed_on(model: Sequence[Episode]) -> list[Sequence[Turn]]:
    """Give each game the moves of another game.

    The order is random, since consecutive seeds often follow a pattern. A dataset's row gets the
    answer of a row with the same form of answer. Knowing which rows need a letter and which need a
    yes or no is only a matter of format.
    """
    answers = [written_answer(episode) for episode in model]
    choices = Counter(map(form_of, set(answers)))
    by_form = defaultdict(list)
    for index in random.Random(0).sample(range(len(model)), len(model)):
        form = form_of(answers[index])
        by_form[form if choices[form] > 1 else ""].append(index)
    giver = {
        a: b
        for indices in by_form.values()
        for a, b in zip(indices, [*indices[1:], indices[0]], strict=True)
    }
    return [model[giver[index]].turns for index in range(len(model))]


def _said_again(turn: Turn, decision: Decision) -> Turn:
    return Turn(decision.messages, turn.text, (), turn.answer_ids, conclusion=turn.conclusion)


@dataclass(frozen=True)
class _Choosing:
    """Answers with the first of its players whose move at that turn has not been refused."""

    players: Sequence[Player]
    refused: Counter[tuple[int, int, int]] = field(default_factory=Counter)
    """The number of refused moves for each match, seat and turn."""

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        return [self._player(decision).answer([decision])[0] for decision in decisions]

    def _player(self, decision: Decision) -> Player:
        table, seat = decision.table, decision.seat
        assert table
        return self.players[self.refused[table.index, seat, len(table.turns[seat])]]

    def reconsiders(self, game: Episode) -> bool:
        """Reject the last move of an invalid game, and return True, if another choice is left."""
        place = game.seed, game.seat, len(game.turns) - 1
        if game.valid or not game.turns or self.refused[place] + 1 == len(self.players):
            return False
        self.refused[place] += 1
        return True


@dataclass(frozen=True)
class _TurnByTurn(_Choosing):
    """Searches one turn at a time. Its last player, whose moves are legal, plays later turns."""

    trying: Counter[int] = field(default_factory=Counter)
    """The turn that is being searched in each match."""

    def _player(self, decision: Decision) -> Player:
        table = decision.table
        assert table
        is_later = len(table.turns[decision.seat]) > self.trying[table.index]
        return self.players[-1] if is_later else super()._player(decision)

    def reconsiders(self, game: Episode) -> bool:
        if game.valid:
            self.trying[game.seed] += 1
            return self.trying[game.seed] < len(game.turns)
        self.refused[place := (game.seed, game.seat, self.trying[game.seed])] += 1
        return self.refused[place] < len(self.players)


@dataclass(frozen=True)
class _Guessing:
    """A player that ignores the prompt, and gives one of `turns` at random."""

    turns: Sequence[Turn]
    draw: int = 0

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        rngs = (random.Random(derive_seed(decision.seed, self.draw)) for decision in decisions)
        return list(map(_said_again, (rng.choice(self.turns) for rng in rngs), decisions))


@dataclass(frozen=True)
class _Replaying:
    """A player that ignores the prompt, and replays the `moves` recorded for each match.

    If a match lasts longer than its record, the player picks from `spare` at random.
    """

    moves: Sequence[Sequence[Turn]]
    spare: Sequence[Turn]

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        return [self._turn(decision) for decision in decisions]

    def _turn(self, decision: Decision) -> Turn | None:
        assert decision.table
        moves, number = self.moves[decision.table.index], len(decision.table.turns[decision.seat])
        retries = _MOST_MORE_CALLS if decision.messages[-1]["role"] == "tool" else _MOST_RETRIES
        # The game is waiting for a move that the model never made.
        if number > len(moves) + retries:
            return None
        said = (
            moves[number]
            if number < len(moves)
            else random.Random(decision.seed).choice(self.spare)
        )
        return _said_again(said, decision)
