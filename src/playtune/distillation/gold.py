"""Stores gold trajectories: a teacher's answers, with its top-k tokens at each position.

Each shard is written atomically and does not depend on the other shards, so writing can be
interrupted at any time.
"""

import bisect
import itertools
import json
import os
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from playtune.config.settings import Distill, Settings
from playtune.distillation.answers import sample_episodes, samples_of, turns_of
from playtune.distillation.losses import TopK, top_k
from playtune.distillation.teachers import Teacher
from playtune.games import plugins
from playtune.games.loaded import LoadedGame
from playtune.games.types import Game, Messages, Turn
from playtune.models.backends.base import Backend
from playtune.models.chat import Chat
from playtune.models.published import load_chat
from playtune.models.samples import Sample
from playtune.storage.directory import RunDirectory
from playtune.storage.documents import read_stored, write_document
from playtune.utils.errors import ConfigError
from playtune.utils.seeds import derive_seed

MANIFEST = "gold.json"
_SHARD_MATCHES = {"cpu": 64, "gpu": 512}


def stage_gold(
    student: Backend, teacher: Teacher, game: Game, stage: Distill, directory: RunDirectory
) -> Callable[[int], tuple[list[Sample], list[TopK]]]:
    """Return a function from a step to its batch of gold trajectories.

    If the user gave no store, first write one with as many matches as the stage will read, up to
    `gold_matches`.
    """
    settings, folder = student.spec, _folder(stage, directory)
    if not stage.gold_weight:
        return no_gold
    # Load the published tokenizer, because Unsloth may add a token to the student's.
    chat, _ = load_chat(settings)
    if not stage.gold:
        steps = sum(stage.gold_weight_at(step) > 0 for step in range(stage.steps))
        matches = min(stage.gold_matches, steps * stage.batch_size)
        directory.say("  Writing gold trajectories. The estimate of the time left excludes this.")
        write_store(folder, teacher, chat, game, stage, {}, matches, directory.say)
    store = GoldStore(folder, chat, settings.context)
    return partial(store.batch, stage.batch_size, derive_seed(settings.seed, stage.name))


def gold_openings(game: Game, stage: Distill, directory: RunDirectory) -> Iterator[Messages]:
    """Yield the first prompts of the store's matches.

    The store holds only tokens, so the matches are created again from their seeds.
    """
    folder = _folder(stage, directory)
    if stage.gold_weight and (manifest := read_stored(folder, MANIFEST)):
        first = derive_seed(manifest["seed"], "gold")
        count = manifest["shard_matches"] * len(list(folder.glob("*.safetensors")))
        for seed in range(first, first + count):
            yield from game.match("train", seed).begin().observations.values()


def source_of(settings: Settings, stage: Distill, game: Game) -> dict[str, Any]:
    """Return the teacher, the game and the data hashes, as a user's store records them."""
    teacher = Path(str(stage.teacher))
    return {
        "teacher": plugins.weights_fingerprint(teacher) if teacher.is_dir() else stage.teacher,
        "game": [Path(settings.game_file).stem, settings.game | stage.game],
        "data": sorted(map(plugins.fingerprint, game.files())),
    }


def require_source(folder: Path, source: dict[str, Any], game: LoadedGame) -> None:
    """Raise ConfigError if the store was written for another teacher, game or data file.

    Data files are compared by content and not by path. An option that is set to its default equals
    one that is not set.
    """
    fields = type(game.single.game).model_fields if game.single else {}
    defaults = {name: field.default for name, field in fields.items()}

    def comparable(record: dict[str, Any]) -> dict[str, Any]:
        (name, options), paths = record["game"], ("data", "test_data") if record["data"] else ()
        changed = {k: v for k, v in options.items() if v != defaults.get(k) and k not in paths}
        return {"game": [name, changed], "data file": record["data"], "teacher": record["teacher"]}

    stored = read_stored(folder, MANIFEST) or {}
    # A store that a run wrote for itself does not record its source.
    if not source.keys() <= stored.keys():
        return
    written, current = comparable(stored), comparable(json.loads(json.dumps(source)))
    for key in (name for name in current if written[name] != current[name]):
        raise ConfigError(
            f"{folder} was written for another {key}: {written[key]!r:.200}, and this run has "
            f"{current[key]!r:.200}. Use the same {key}, or write a new store with: "
            "playtune gold"
        )


def _folder(stage: Distill, directory: RunDirectory) -> Path:
    return Path(stage.gold or directory.path / "gold" / stage.name)


def no_gold(step: int) -> tuple[list[Sample], list[TopK]]:
    return [], []


def write_store(
    folder: Path,
    teacher: Teacher,
    student: Chat,
    game: Game,
    stage: Distill,
    source: dict[str, Any],
    matches: int,
    say: Callable[[str], None],
) -> None:
    """Write the missing shards, until the store holds at least `matches` matches.

    `source` goes into the manifest, and must be the same for all shards.
    """
    settings = teacher.backend.spec
    size = _SHARD_MATCHES[settings.backend]
    manifest = source | {
        "vocabulary": student.vocabulary,
        "template": student.sample_prompt,
        "load_in_4bit": settings.load_in_4bit,
        "top_k": stage.top_k,
        "max_answer_tokens": settings.max_answer_tokens,
        "seed": settings.seed,
        "shard_matches": size,
    }
    _claim(folder, json.loads(json.dumps(manifest)))
    first, shards = derive_seed(settings.seed, "gold"), -(-matches // size)
    for number in range(shards):
        if (file := folder / f"{number:06}.safetensors").exists():
            continue
        seeds = range(first + number * size, first + (number + 1) * size)
        played = sample_episodes(teacher.backend, teacher.weights, game, "train", seeds, seeds[0])
        draft = file.with_suffix(".partial")
        save_file(_shard(teacher, student, turns_of(played), stage.top_k), draft)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(file)
        say(f"  The teacher has played {(number + 1) * size} of {shards * size} gold matches")


def _claim(folder: Path, manifest: dict[str, Any]) -> None:
    """Write the manifest of a new store, or check that an existing store has the same one."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (stored := read_stored(folder, MANIFEST)):
        write_document(folder / MANIFEST, manifest)
    elif changed := [key for key, value in manifest.items() if stored.get(key) != value]:
        raise ConfigError(
            f"{folder} was started with another {changed[0]}: {stored.get(changed[0])!r:.200}. "
            "Use that value again, or pass another --out."
        )


def _shard(teacher: Teacher, student: Chat, turns: list[Turn], k: int) -> dict[str, torch.Tensor]:
    samples = samples_of(turns, student)
    probs = teacher.read(turns).of(range(len(samples)))
    # Some LM heads are padded beyond the vocabulary, and the student's head may lack those rows.
    vocabulary_size = len(student.tokenizer)
    tops = [
        top_k(probs.logits(tile)[:, :vocabulary_size].log_softmax(dim=-1), k)
        for tile in probs.tiles()
    ]
    top = TopK(*(torch.cat(parts).cpu() for parts in zip(*tops, strict=True)))
    return {
        "lengths": torch.tensor([(len(sample.prompt), len(sample.answer)) for sample in samples]),
        "tokens": torch.tensor(
            [token for sample in samples for token in sample.ids], dtype=torch.int32
        ),
        "ids": top.ids.int(),
        "logprobs": top.logprobs,
        "tail": top.tail,
    }


class GoldStore:
    """A reader of gold trajectories, which keeps only their lengths in memory.

    A trajectory is read from the disk when a batch needs it.
    """

    def __init__(self, folder: Path, student: Chat, context: int) -> None:
        self._files = sorted(folder.glob("*.safetensors"))
        if not (manifest := read_stored(folder, MANIFEST)) or not self._files:
            raise ConfigError(
                f"{folder} holds no gold trajectories. Write them with: playtune gold"
            )
        if (manifest["vocabulary"], manifest["template"]) != (
            student.vocabulary,
            student.sample_prompt,
        ):
            raise ConfigError(
                f"{folder} was written for a student with another vocabulary or chat template. "
                "Write a new store with this run's --model."
            )
        self.game = manifest.get("game")
        self._lengths = [self._read_lengths(file) for file in self._files]
        self._starts = [0, *itertools.accumulate(map(len, self._lengths))]
        if (longest := max(int(lengths.sum(dim=1).max()) for lengths in self._lengths)) > context:
            raise ConfigError(
                f"{folder} has a trajectory of {longest} tokens. Raise context to at least that."
            )

    def __len__(self) -> int:
        return self._starts[-1]

    def batch(self, size: int, seed: int, step: int) -> tuple[list[Sample], list[TopK]]:
        """Return the batch of a step. The store is reshuffled for each epoch."""
        positions = [divmod(index, len(self)) for index in range(step * size, (step + 1) * size)]
        orders = {
            epoch: random.Random(derive_seed(seed, epoch)).sample(range(len(self)), len(self))
            for epoch in {epoch for epoch, _ in positions}
        }
        trajectories = [self._trajectory(orders[epoch][position]) for epoch, position in positions]
        return [sample for sample, _ in trajectories], [top for _, top in trajectories]

    def _trajectory(self, index: int) -> tuple[Sample, TopK]:
        shard = bisect.bisect_right(self._starts, index) - 1
        lengths, row = self._lengths[shard], index - self._starts[shard]
        prompt, answer = lengths[row].tolist()
        first_token, first_answer = int(lengths[:row].sum()), int(lengths[:row, 1].sum())
        with safe_open(self._files[shard], "pt") as file:
            tokens: Sequence[int] = file.get_slice("tokens")[
                first_token : first_token + prompt + answer
            ].tolist()
            ids, logprobs, tail = (
                file.get_slice(name)[first_answer : first_answer + answer] for name in TopK._fields
            )
        return Sample(tuple(tokens[:prompt]), tuple(tokens[prompt:])), TopK(
            ids.long(), logprobs, tail
        )

    @staticmethod
    def _read_lengths(path: Path) -> torch.Tensor:
        try:
            with safe_open(path, "pt") as file:
                lengths: torch.Tensor = file.get_tensor("lengths").clone()
        except (OSError, SafetensorError) as error:
            raise ConfigError(
                f"{path} is damaged ({error}). Delete it, and run the gold command again."
            ) from error
        return lengths
