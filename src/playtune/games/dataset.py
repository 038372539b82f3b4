"""Turns a dataset of prompts into a game, with TRL-style tools and environments."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import Field, ValidationError

from playtune.games import tools as calling
from playtune.games.row_index import LABELS, Index, Layout, index_sources, naming
from playtune.games.splits import Rows
from playtune.games.tasks import Task, Toolbox
from playtune.games.types import ENVIRONMENT, PROMPT, Episode, Game, Messages, Split
from playtune.grading import reference_text
from playtune.rows.columns import DecimalMark, answer_in, read_answer, train_and_test
from playtune.rows.source import Record, as_row
from playtune.utils.errors import ConfigError, invalid_value
from playtune.utils.seeds import OwnRandomness


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


class DatasetGame(Game):
    """A game whose matches are the rows of a dataset.

    `score` is a reward or a list of rewards. Evaluation uses it to score the held-out rows.
    """

    data: Any = Field(default=None, repr=False)
    score: Any = None
    test_data: Any = Field(default=None, repr=False)
    tools: tuple[Callable[..., Any], ...] = ()
    environment_factory: Callable[[], Any] | dict[str, Callable[[], Any]] | None = None
    prompt_column: str | None = None
    choices_column: str | None = None
    decimal: DecimalMark | None = None
    system_prompt: str | None = None
    max_tool_calls: int | None = Field(default=None, ge=0)
    tool_timeout: float = Field(default=30, gt=0, le=1_000_000)
    group_rows: bool = True
    hold_out: Literal["auto", "draws"] = "auto"

    def __init__(self, data: Any = None, **options: Any) -> None:
        try:
            super().__init__(**({} if data is None else {"data": data}), **options)
        except ValidationError as error:
            raise invalid_value(error, "game.") from None
        if self.data is None and not callable(self.environment_factory):
            raise ConfigError("This game needs rows with a prompt. Pass --data FILE_OR_NAME.")
        self._check_routes(self.rows)

    @cached_property
    def rows(self) -> Rows:
        data = [{}] if self.data is None else self.data
        layout = Layout(self.prompt_column, self.choices_column, bool(self.environment_factory))
        train, test, remarks = train_and_test(data, self.test_data, layout.wanted, LABELS)
        indexes = index_sources((train,) if test is None else (train, test), layout)
        return Rows(indexes, remarks, self.group_rows, self.hold_out == "draws")

    @cached_property
    def toolboxes(self) -> dict[str | None, Toolbox]:
        """Return the toolboxes, keyed by the name that a row's `environment` column gives."""
        factories = self.environment_factory
        named: Mapping[Any, Any] = factories if isinstance(factories, dict) else {None: factories}
        return {name: Toolbox(self.tools, factory) for name, factory in named.items()}

    def _check_routes(self, rows: Rows) -> None:
        if not isinstance(factories := self.environment_factory, dict):
            return
        for index in rows.indexes:
            for record in index.source.select(["environment"]):
                if (name := record.value.get("environment")) not in list(factories):
                    raise ConfigError(
                        f"{record.origin} has the environment {name!r:.100}. Name one of "
                        f"{', '.join(factories)}."
                    )

    @property
    def columns(self) -> set[str]:
        """Return the columns that rewards can use in every split."""
        shared = set.intersection(*({*index.source.columns} for index in self.rows.indexes))
        return shared | ({ENVIRONMENT} if self.environment_factory else set())

    def match(self, split: Split, seed: int) -> Task:
        unit = self.rows.unit(split, seed)
        return self._task(*self.rows.deal(split, seed), OwnRandomness(split, seed), unit)

    def _task(
        self, index: Index, place: int, randomness: OwnRandomness, unit: str | None = None
    ) -> Task:
        record = index.source.record(place)
        row = dict.fromkeys(index.source.columns) | deepcopy(as_row(record))
        prompt = index.prompts.prompt(record._replace(value=row))
        messages, choices = prompt.with_choices(index.labelling)
        is_text = isinstance(row.get(str(index.prompts.column)), str)
        row[PROMPT] = messages[-1]["content"] if is_text else messages
        facts: dict[str, Any] = {"row": record.origin} | ({"choices": choices} if choices else {})
        if (reference := self._reference(record, row)) is not answer_in(row):
            facts["reference"] = reference
        if self.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        is_routed = isinstance(self.environment_factory, dict)
        return Task(
            messages,
            row,
            facts=facts,
            unit=unit,
            toolbox=self.toolboxes[row["environment"] if is_routed else None],
            randomness=randomness,
            is_routed=is_routed,
            max_tool_calls=self.max_tool_calls,
            tool_timeout=self.tool_timeout,
        )

    def _reference(self, record: Record, row: Mapping[str, Any]) -> Any:
        """Return the row's parsed answer, or None if it is missing or ambiguous."""
        with suppress(ValueError):
            return read_answer(answer_in(row), record.delimiter, self.decimal)
        return None

    def require_clear_answers(self) -> None:
        """Raise an error if an answer in a table is ambiguous, such as "1,234"."""
        for index in self.rows.indexes:
            for record in index.source if index.source.record(0).delimiter else ():
                with naming(record.origin):
                    read_answer(answer_in(record.value), record.delimiter, self.decimal)

    def check_rows(self, check: Callable[[Any], object]) -> None:
        """Call `check` on every row, and name the row if it raises ValueError."""
        for record in (record for index in self.rows.indexes for record in index.source):
            with naming(record.origin):
                check(as_row(record))

    def longest_prompts(self) -> Iterator[tuple[str, Messages]]:
        """Yield the longest prompts with their origins, without any text that `reset` adds."""
        for index in self.rows.indexes:
            for place in index.longest:
                task = self._task(index, place, OwnRandomness())
                yield task.facts["row"], task.messages

    def demonstration(self, seed: int) -> Messages | None:
        """Return a conversation that ends with the row's `completion`, or else its answer."""
        task = self.match("train", seed)
        taught = task.row.get("completion") or task.facts.get("reference", answer_in(task.row))
        match taught:
            case [{"role": _}, *_]:
                turns = taught
            case _:
                try:
                    turns = [{"role": "assistant", "content": reference_text(taught)}]
                except ValueError:
                    return None
        return [*task.begin().observations[0], *map(calling.with_written_calls, turns)]

    def pose(self, text: str) -> Messages:
        opening = self.match("final", 0).begin().observations[0]
        rules = [message for message in opening[:1] if message["role"] == "system"]
        asked = [*rules, {"role": "user", "content": text}]
        return calling.with_tools(asked, opening[0].get(calling.TOOLS))

    def without(self, keys: Collection[int]) -> "DatasetGame":
        """Return a copy of the game that does not train on the prompts with these hashes."""
        copy = self.model_copy()
        vars(copy)["rows"] = self.rows.without(keys)
        return copy

    def files(self) -> list[Path]:
        """Return the data files that were named. The rows' fingerprint covers a folder's files."""
        sources = (index.source for index in self.rows.indexes)
        named = {
            Path(os.path.expanduser(data)) for data in (self.data, self.test_data) if _is_path(data)
        }
        return [file for source in sources for file in source.files if file in named]

    def remarks(self) -> list[str]:
        return self.rows.remarks

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        values = defaultdict(list)
        for episode in episodes:
            for name in episode.facts.keys() & {"tool_calls", "tool_failures"}:
                values[name].append(episode.facts[name])
        return {name: fmean(values[name]) for name in sorted(values)}
