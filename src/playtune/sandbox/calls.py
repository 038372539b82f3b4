"""Lets tests, or playtune, call an answer's functions in a sandbox.

Only plain data crosses between them. Any other object stays with the answer, and the tests get a
stand-in for it. So an answer can neither read the tests, nor alter how they compare its results.
"""

import builtins
import collections
import datetime
import decimal
import fractions
import functools
import io
import json
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn

_LISTS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (list, tuple, set, frozenset, collections.deque, bytes, bytearray)
}
_DICTS: dict[str, Any] = {
    kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)
}
_TEXTS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (complex, decimal.Decimal, fractions.Fraction, datetime.datetime, datetime.date)
}


_KINDS = _LISTS | _DICTS | _TEXTS
_MUTABLE = {"list", "set", "deque", "bytearray", "array", *_DICTS}
_LONGEST_MESSAGE = 2**26


class _Shared:
    """The mutable values of one request and its reply, which both ends number alike.

    With them, a value that occurs twice stays one value, and a change in place reaches the caller.
    """

    def __init__(self) -> None:
        self.values, self.numbers, self.sent = dict[int, Any](), dict[int, int](), set[int]()

    def number(self, value: Any) -> int:
        number = self.numbers.setdefault(id(value), len(self.values))
        self.values[number] = value
        return number

    def merged(self, number: int, received: Any) -> Any:
        ours = self.values.setdefault(number, received)
        self.numbers[id(ours)] = number
        if ours is not received and hasattr(ours, "shape"):
            ours[...] = received
        elif ours is not received:
            ours.clear()
            (ours.extend if hasattr(ours, "extend") else ours.update)(received)
        return ours


class Ended(BaseException):
    """The other end has gone. The argument is the error to raise for that."""


class Line:
    """One end of the connection. Either end can lend objects, and call those of the other end."""

    def __init__(
        self,
        reader: IO[str],
        write: Callable[[str], object],
        on_end: Callable[[], NoReturn],
        lends_attributes: bool = False,
    ) -> None:
        self._reader, self._write, self._on_end = reader, write, on_end
        self._lends_attributes, self._lent = lends_attributes, list[Any]()
        self.is_waiting, self.requests = False, 0

    @classmethod
    def in_the_sandbox(cls, lends_attributes: bool) -> "Line":
        """Take over the standard streams. If the other end goes, exit at once."""
        write = functools.partial(print, end="", file=sys.stdout, flush=True)
        line = cls(sys.stdin, write, functools.partial(os._exit, 1), lends_attributes)
        sys.stdin, sys.stdout = io.StringIO(), io.StringIO()
        sys.set_int_max_str_digits(0)
        return line

    def send(self, shared: _Shared, *message: Any) -> None:
        self._write(f"{json.dumps([self._packed(part, shared) for part in message])}\n")

    def receive(self, shared: _Shared | None = None) -> Any:
        """Serve the other end's requests, until it sends a result or an error."""
        while True:
            self.is_waiting = True
            if not (text := self._reader.readline(_LONGEST_MESSAGE)):
                self._on_end()
            kind, *packed = json.loads(text)
            values = shared if shared and kind != "request" else _Shared()
            parts = [self._unpacked(part, values) for part in packed]
            self.is_waiting = False
            if kind == "result":
                return parts
            if kind == "error":
                known = getattr(builtins, parts[0], None)
                is_error = isinstance(known, type) and issubclass(known, Exception)
                raise (known if is_error else Exception)(parts[1])  # type: ignore[misc]
            given = list(values.values.values())
            try:
                self.send(values, "result", self._result(*parts), tuple(given))
            except Exception as error:
                name = next(k.__name__ for k in type(error).__mro__ if k.__module__ == "builtins")
                self.send(_Shared(), "error", name, str(error))

    def _result(self, target: Any, action: str, arguments: Any, keywords: Any) -> Any:
        if action == "call":
            return target(*arguments, **dict(keywords))
        if self._lends_attributes:
            return getattr(builtins, action)(target, *arguments)
        raise TypeError("An answer can only call the objects that it is given.")

    def ask(self, target: "StandIn", action: str, /, *arguments: Any, **keywords: Any) -> Any:
        self.requests += 1
        self.send(shared := _Shared(), "request", target, action, arguments, (*keywords.items(),))
        try:
            return self.receive(shared)[0]
        except StopIteration as error:  # It could end a loop of the tests before any assertion.
            raise error if action == "next" else RuntimeError("StopIteration") from None

    def _packed(self, value: Any, shared: _Shared) -> Any:
        if isinstance(value, StandIn):
            return ["yours", value._number]
        if isinstance(value, str | int | float | None):
            return value
        name = next((name for name, kind in _KINDS.items() if isinstance(value, kind)), None)
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            if type(value).__name__ != "ndarray":
                return self._packed(value.item(), shared)
            name = "array"
        if name is None:
            self._lent.append(value)
            return ["mine", len(self._lent) - 1]
        if name in _TEXTS:
            return [name, str(value)]
        if (number := shared.number(value) if name in _MUTABLE else None) in shared.sent:
            return ["again", number]
        shared.sent.update([] if number is None else [number])
        if name == "array":
            return [name, value.tolist(), number]
        items = value.items() if name in _DICTS else value
        return [name, [self._packed(item, shared) for item in items], number]

    def _unpacked(self, packed: Any, shared: _Shared) -> Any:
        if not isinstance(packed, list):
            return packed
        name, content = packed[:2]
        if name in ("yours", "again"):
            return self._lent[content] if name == "yours" else shared.values[content]
        if name == "mine":
            return StandIn(self, content)
        if name in _TEXTS:
            return getattr(_TEXTS[name], "fromisoformat", _TEXTS[name])(content)
        if name == "array":
            import numpy

            return shared.merged(packed[2], numpy.array(content))
        items = [self._unpacked(item, shared) for item in content]
        value = _DICTS[name](dict(items)) if name in _DICTS else _LISTS[name](items)
        return shared.merged(packed[2], value) if name in _MUTABLE else value


class StandIn:
    """An object at the other end. It equals nothing else, so it cannot claim to be any result."""

    _line: Line
    _number: int

    def __init__(self, line: Line, number: int) -> None:
        vars(self).update(_line=line, _number=number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._line.ask(self, "call", *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return self._line.ask(self, "getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._line.ask(self, "setattr", name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.__getattr__("__getitem__")(key)

    def __len__(self) -> int:
        return int(self._line.ask(self, "len"))

    def __bool__(self) -> bool:
        return bool(self._line.ask(self, "bool"))

    def __repr__(self) -> str:
        return str(self._line.ask(self, "repr"))

    def __str__(self) -> str:
        return str(self._line.ask(self, "str"))

    def __iter__(self) -> Iterator[Any]:
        iterator = self._line.ask(self, "iter")
        return iter(lambda: next(iterator), object())

    def __next__(self) -> Any:
        return self._line.ask(self, "next")


def answer(source: str) -> None:
    print(flush=True)  # This says that the sandbox has started.
    line = Line.in_the_sandbox(lends_attributes=True)
    module = sys.modules["answer"] = types.ModuleType("answer")
    exec(source, vars(module))
    line.send(
        _Shared(),
        "result",
        {name: value for name, value in vars(module).items() if callable(value)},
    )
    line.receive()
