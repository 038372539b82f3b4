"""Lets tests in one sandbox call an answer's functions in another. Both run this file as a script.

Only plain data crosses between them. Any other object stays with the answer, and the tests get a
stand-in for it. So an answer can neither read the tests, nor alter how they compare its results.
"""

import ast
import builtins
import collections
import datetime
import decimal
import fractions
import io
import json
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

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


class Line:
    """One end of the connection. Either end can lend objects, and call those of the other end."""

    def __init__(self, lends_attributes: bool) -> None:
        self._in, self._out, self._lent = sys.stdin, sys.stdout, list[Any]()
        self._lends_attributes = lends_attributes
        sys.stdin, sys.stdout = io.StringIO(), io.StringIO()
        sys.set_int_max_str_digits(0)

    def send(self, *message: Any) -> None:
        print(json.dumps([self._packed(part) for part in message]), file=self._out, flush=True)

    def receive(self) -> Any:
        """Serve the other end's requests, until it sends a result or an error."""
        while True:
            if not (text := self._in.readline()):
                sys.modules["os"]._exit(1)  # The tests must not be able to catch this.
            kind, *parts = map(self._unpacked, json.loads(text))
            if kind == "result":
                return parts
            if kind == "error":
                known = getattr(builtins, parts[0], None)
                is_error = isinstance(known, type) and issubclass(known, Exception)
                raise (known if is_error else Exception)(parts[1])  # type: ignore[misc]
            try:
                self._serve(*parts)
            except Exception as error:
                name = next(k.__name__ for k in type(error).__mro__ if k.__module__ == "builtins")
                self.send("error", name, str(error))

    def _serve(self, target: Any, action: str, arguments: list[Any], keywords: Any) -> None:
        if action == "call":
            # The arguments go back too, because a function may change them in place.
            self.send("result", target(*arguments, **keywords), arguments)
        elif self._lends_attributes:
            self.send("result", getattr(builtins, action)(target, *arguments), [])
        else:
            raise TypeError("An answer can only call the objects that the tests give it.")

    def ask(self, target: "StandIn", action: str, /, *arguments: Any, **keywords: Any) -> Any:
        self.send("request", target, action, list(arguments), keywords)
        try:
            result, changed = self.receive()
        except StopIteration as error:  # It could end a loop of the tests before any assertion.
            raise error if action == "next" else RuntimeError("StopIteration") from None
        for ours, theirs in zip(arguments, changed, strict=False):
            if type(ours) is list and type(theirs) is list:
                ours[:] = theirs
            elif type(ours) in (dict, set) and type(theirs) is type(ours):
                ours.clear()
                ours.update(theirs)
        return result

    def _packed(self, value: Any) -> Any:
        if isinstance(value, StandIn):
            return ["yours", value._number]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            is_array = type(value).__name__ == "ndarray"
            return ["array", value.tolist()] if is_array else self._packed(value.item())
        if isinstance(value, str | int | float | None):
            return value
        for name, kind in (_LISTS | _DICTS | _TEXTS).items():
            if isinstance(value, kind):
                items = value.items() if name in _DICTS else value
                return [name, str(value) if name in _TEXTS else list(map(self._packed, items))]
        self._lent.append(value)
        return ["mine", len(self._lent) - 1]

    def _unpacked(self, packed: Any) -> Any:
        if not isinstance(packed, list):
            return packed
        name, value = packed
        if name in ("yours", "mine"):
            return self._lent[value] if name == "yours" else StandIn(self, value)
        if name == "array":
            return sys.modules["numpy"].array(value)
        if name in _TEXTS:
            return getattr(_TEXTS[name], "fromisoformat", _TEXTS[name])(value)
        items = list(map(self._unpacked, value))
        return _DICTS[name](dict(items)) if name in _DICTS else _LISTS[name](items)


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

    def __str__(self) -> str:
        return str(self._line.ask(self, "str"))

    def __iter__(self) -> Iterator[Any]:
        iterator = self._line.ask(self, "iter")
        return iter(lambda: next(iterator), object())

    def __next__(self) -> Any:
        return self._line.ask(self, "next")


def answer(source: str) -> None:
    line = Line(lends_attributes=True)
    module = sys.modules["answer"] = types.ModuleType("answer")
    exec(source, vars(module))
    line.send("result", {name: value for name, value in vars(module).items() if callable(value)})
    line.receive()


def test(source: str, entry_point: str | None) -> None:
    line = Line(lends_attributes=False)
    [defined] = line.receive()
    tree = ast.parse(f"{source}\n{entry_point}")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names: dict[str, Any] = {"__name__": "tests"}
    for name in used - vars(builtins).keys():
        # An answer cannot replace a built-in function or a module that the tests rely on.
        is_called = f"{name}(" in source and f"{name}." not in source
        if name in sys.modules and not is_called:
            names[name] = sys.modules[name]
        elif name in defined:
            names[name] = defined[name]
    if entry_point and entry_point in defined:
        names[entry_point] = defined[entry_point]
    exec(source, names)
    for run in _test_functions(source, names, entry_point):
        run()


def _test_functions(
    source: str, names: dict[str, Any], entry_point: str | None
) -> Iterator[Callable[[], Any]]:
    """Yield the tests that the source only defines: HumanEval's, pytest's and unittest's."""
    unittest = sys.modules["unittest"]
    for node in ast.parse(source).body:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        value = names[node.name]
        if node.name == "check" and entry_point:
            yield lambda: names["check"](eval(entry_point, names))
        elif isinstance(value, type) and issubclass(value, unittest.TestCase):
            yield unittest.defaultTestLoader.loadTestsFromTestCase(value).debug
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            yield from [value] * (not node.args.args)
