"""Lets the stock trainer play a game, in the way that TRL's own loop of tool calls works."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from playtune.diagnostics.bench.workloads import reply_ids
from playtune.games.loop import Decision, play_seated
from playtune.games.types import Episode, Game, Messages
from playtune.models.chat import Chat
from playtune.models.player import ModelPlayer
from playtune.models.samples import Completion, Ids, Request


@dataclass
class StockGames:
    """A `rollout_func` for a game of one seat whose conversation grows.

    Each turn is sampled afresh. A match gives one row, in which the game's replies are masked.
    """

    game: Game
    sampled_tokens: int = 0
    decode_steps: int = 0

    @staticmethod
    def prompt(seed: int) -> Messages:
        """Return the dataset's prompt that stands for a training match."""
        return [{"role": "user", "content": str(seed)}]

    def __call__(self, prompts: list[Messages], trainer: Any) -> dict[str, Any]:
        seeds = [int(message["content"]) for [message] in prompts]
        chat, sample = Chat(trainer.processing_class), partial(self._sample, trainer)
        player = _Appending(chat, sample, longest_prompt=0, greedy_answers=None)
        played = play_seated(self.game, "train", seeds, [[player]] * len(seeds), 0)
        episodes = [episode for [episode] in played]
        rows, masks = zip(*map(_row_and_mask, episodes), strict=True)
        return {
            "prompt_ids": [list(episode.turns[0].prompt_ids) for episode in episodes],
            "completion_ids": list(rows),
            "logprobs": None,
            "env_mask": list(masks),
            "episodes": episodes,
        }

    def _sample(self, trainer: Any, requests: Sequence[Request]) -> list[Completion]:
        prompts = [list(request.prompt) for request in requests]
        answers, _ = trainer._generate_single_turn(prompts, None, {}, num_generations=1)
        self.sampled_tokens += sum(map(len, answers))
        self.decode_steps += max(map(len, answers))
        return [Completion(tuple(ids), ()) for ids in answers]


class _Appending(ModelPlayer):
    """Appends each reply to the tokens so far, so that the whole match is one row of tokens."""

    def requests(self, decisions: Sequence[Decision]) -> dict[int, Request]:
        return {
            index: Request(self._so_far(decision), 0) for index, decision in enumerate(decisions)
        }

    def _so_far(self, decision: Decision) -> Ids:
        assert decision.table
        if not (turns := decision.table.turns[0]):
            return self._prompt(decision.messages)
        last, reply = turns[-1], reply_ids(self.chat, decision.messages[-1])
        return last.prompt_ids + last.answer_ids + (reply if last.truncated else reply[1:])


def _row_and_mask(episode: Episode) -> tuple[list[int], list[int]]:
    row = [*episode.turns[-1].prompt_ids, *episode.turns[-1].answer_ids]
    mask, opening = [0] * len(row), len(episode.turns[0].prompt_ids)
    for turn in episode.turns:
        start = len(turn.prompt_ids)
        mask[start : start + len(turn.answer_ids)] = [1] * len(turn.answer_ids)
    return row[opening:], mask[opening:]
