"""Samples answers from a student or a teacher, and measures how much they repeat."""

import zlib
from collections.abc import Sequence

from playtune.games.loop import play_fixed
from playtune.games.types import Episode, Game, Split, Turn
from playtune.models.backends.base import Backend
from playtune.models.chat import Chat
from playtune.models.samples import Sample
from playtune.models.weights import Weights
from playtune.utils.seeds import seed_globals


def sample_episodes(
    backend: Backend,
    weights: Weights | None,
    game: Game,
    split: Split,
    seeds: Sequence[int],
    sampling_seed: int,
) -> list[Episode]:
    """Play one match per seed at temperature 1, because the KL is defined on that distribution."""
    seed_globals(split, sampling_seed)
    timed = backend.stopwatch.part
    with timed("sampling"), backend.player(1.0, weights) as player, timed("games"):
        return play_fixed(game, split, seeds, [player], sampling_seed)


def turns_of(episodes: Sequence[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


def samples_of(turns: Sequence[Turn], chat: Chat | None = None) -> list[Sample]:
    """Convert turns to samples. With `chat`, render the prompts again for that model."""
    return [
        Sample(
            chat.prompt_ids(turn.messages) if chat else turn.prompt_ids,
            turn.answer_ids,
            sampler_logprobs=turn.sampler_logprobs,
        )
        for turn in turns
    ]


def repetition_ratio(turns: Sequence[Turn]) -> float:
    """Return the answers' size divided by their compressed size, compressing each separately."""
    texts = [turn.text.encode(errors="replace") for turn in turns]
    return sum(map(len, texts)) / max(sum(len(zlib.compress(text)) for text in texts), 1)
