"""Reads every row of a dataset's split once, and keeps a hash of each prompt."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from playtune.games.messages import read_prompt
from playtune.games.prompts import Prompt, build_prompt, may_join_a_prompt
from playtune.games.sameness import RowKeys, asked, hash_of
from playtune.games.types import PROMPT
from playtune.grading import reference_text
from playtune.rows.cells import MOST_CHARACTERS, is_empty
from playtune.rows.choices import Labelling, labelling_of
from playtune.rows.columns import ANSWERS, column_among, lower
from playtune.rows.source import Record, Source, Wanted, as_text
from playtune.utils.errors import ConfigError, listed

LABELS = (*ANSWERS, "label")
"""The columns that may hold the correct answer."""
_PROMPTS = (PROMPT, "question", "problem")
_NAME_IT = "name its column with prompt_column"
_LONGEST = 256  # the preflight checks that this many of the longest prompts fit the context


class Layout(NamedTuple):
    """The options that decide how a dataset's rows become prompts."""

    prompt_column: str | None
    choices_column: str | None
    is_for_an_environment: bool
    """Whether an environment builds its task from the whole row. If so, the whole row is hashed."""

    def prompt_among(self, names: list[str]) -> str | None:
        return column_among(names, [self.prompt_column] if self.prompt_column else _PROMPTS)

    @property
    def wanted(self) -> Wanted:
        return _wanted(self)


@lru_cache
def _wanted(layout: Layout) -> Wanted:
    """Return the same `Wanted` object for equal layouts, so that a file is read only once."""
    return Wanted(layout.prompt_among, "a prompt", _NAME_IT)


@contextmanager
def naming(origin: str) -> Iterator[None]:
    """Turn a ValueError into a message that names the row."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}.") from None


def _spelling(text: str) -> str:
    """Normalise a prompt for the hash that orders rows. Stored splits depend on this."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _is_listed(choice: str, prompt: str) -> bool:
    """Tell whether the prompt has the choice after a dash, or a label such as `B.` or `(2)`."""
    before = prompt.split(choice)[:-1]
    return any(re.search(r"(?:\b\w[.):\]]|-)[\s*]*$", text[-20:]) for text in before)


@dataclass(frozen=True, eq=False)
class Prompts:
    """The prompts of a source's rows."""

    source: Source
    layout: Layout

    @cached_property
    def column(self) -> str | None:
        column, layout = self.layout.prompt_among(self.source.columns), self.layout
        if not column and (layout.prompt_column or not layout.is_for_an_environment):
            raise ConfigError(
                f"{self.source.name} has no {layout.prompt_column or PROMPT} among its columns "
                f"({listed(self.source.columns)}). Add one, or {_NAME_IT}."
            )
        return column

    @cached_property
    def joinable(self) -> list[str]:
        """Return the other columns that may be part of a prompt."""
        if self.layout.is_for_an_environment:
            return []
        named = lower(self.layout.choices_column)
        others = (name for name in self.source.columns if name != self.column)
        return [name for name in others if may_join_a_prompt(name) or lower(name) == named]

    @cached_property
    def label(self) -> str:
        return column_among(self.source.columns, LABELS) or ""

    @property
    def is_whole(self) -> bool:
        """Tell whether the column holds the whole prompt, as in TRL, and not only the question."""
        return bool(self.layout.prompt_column) or lower(self.column) == PROMPT

    def records(self) -> Iterator[Record]:
        if self.layout.is_for_an_environment:
            return iter(self.source)
        label = [self.label] if self.joinable else []
        return self.source.select([str(self.column), *self.joinable, *label])

    def prompt(self, record: Record) -> Prompt:
        """Return a row's prompt before its choices are shown, or raise ValueError."""
        value = record.value.get(self.column, None if self.column else "")
        alone = Prompt(read_prompt(value), None, [lower(self.column)])
        if not self.joinable or not isinstance(value, str):
            return alone
        if not self.is_whole or self.layout.choices_column:
            joined = self._joined(record)
            return joined if joined.columns != alone.columns else alone
        with suppress(ValueError):  # a column that holds no valid choices is left for the rewards
            choices, columns = self._joined(record)[1:]
            if choices and not all(_is_listed(text, value) for text in choices.texts):
                return Prompt(
                    alone.messages, choices, [name for name in columns if name != "system"]
                )
        return alone

    def _joined(self, record: Record) -> Prompt:
        return build_prompt(
            record.value,
            str(self.column),
            self.label,
            is_in_a_table=bool(record.delimiter),
            with_passage=not self.is_whole,
            choices_column=self.layout.choices_column,
        )

    def labelled_rows(self) -> Iterator[tuple[str, Any, str]]:
        """Yield the origin, the choices and the answer of each row that has them."""
        for record in self.records() if self.joinable and self.label else ():
            with naming(record.origin):
                choices, answer = self.prompt(record).choices, record.value.get(self.label)
                if choices and not is_empty(answer):
                    yield record.origin, choices, reference_text(answer)


@dataclass(frozen=True, eq=False)
class Index:
    prompts: Prompts
    labelling: Labelling
    keys: Any
    """The hash that decides each row's split.

    It starts as the hash of the prompt column. `Rows` then gives all rows of a game the same hash.
    """
    shown_keys: Any
    """The hash of each row's prompt with its passage and its choices."""
    wordings: Any
    """Each row's `RowKeys`."""
    longest: list[int]
    used: set[str]
    """The names, in lower case, of the columns that prompts are made of."""

    @property
    def source(self) -> Source:
        return self.prompts.source


@lru_cache(maxsize=8)
def index_sources(sources: tuple[Source, ...], layout: Layout) -> list[Index]:
    splits = [Prompts(source, layout) for source in sources]
    try:
        labelling = labelling_of([row for split in splits for row in split.labelled_rows()])
    except ValueError as error:
        raise ConfigError(f"{error}.") from None
    return [_index(prompts, labelling) for prompts in splits]


def _index(prompts: Prompts, labelling: Labelling) -> Index:
    import numpy as np

    count, used = len(prompts.source), set()
    keys, shown_keys = np.zeros((2, count), dtype="<u8")
    wordings = np.zeros((count, len(RowKeys._fields)), dtype="<u8")
    sizes = np.zeros(count, dtype=np.int32)
    for place, record in enumerate(prompts.records()):
        try:  # the `naming` context manager would be too slow for a million rows
            prompt = prompts.prompt(record)
            messages, _ = prompt.with_choices(labelling)
            sizes[place] = size = sum(len(message["content"]) for message in messages)
            if size > MOST_CHARACTERS:
                raise ValueError(f"its prompt is over {MOST_CHARACTERS:,} characters. Shorten it")
            is_by_row = prompts.layout.is_for_an_environment
            if not (text := as_text(record.value) if is_by_row else _spelling(asked(messages))):
                raise ValueError("its prompt is empty. Write one, or remove the row")
        except ValueError as error:
            raise ConfigError(f"{record.origin}: {error}.") from None
        keys[place] = shown_keys[place] = key = hash_of(text)
        wordings[place] = (key, key, 0) if is_by_row else prompt.keys(messages, record.value)
        if len(prompt.columns) > 1:
            keys[place] = hash_of(_spelling(asked(read_prompt(record.value[prompts.column]))))
        used.update(prompt.columns)
    longest = np.argsort(-sizes, kind="stable")[:_LONGEST].tolist()
    return Index(prompts, labelling, keys, shown_keys, wordings, longest, used)
