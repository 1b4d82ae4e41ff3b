"""Finding where a script's callbacks keep their state: attributes, closures, globals and helper objects."""

import argparse
import contextlib
import csv
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from launcher.internals.keras3 import is_callback
from launcher.task.tracing.lines import is_users

_DEEPEST, _LONGEST = 10, 1000  # references from a callback, and items of a collection that is searched
_SEARCHED = types.SimpleNamespace, argparse.Namespace, csv.DictWriter
_CSV_WRITER = type(csv.writer(types.SimpleNamespace(write=len)))


class Namespace(NamedTuple):
    """Named values, with a path from their callback that is the same whenever the script runs."""

    path: str  # empty for the callback's own attributes
    values: Mapping[str, Any]
    bind: Callable[[str, Any], None]  # raises TypeError or IndexError if the name cannot get another value


class Search:
    """Visits each object and each global once. It follows the user's own code and classes only."""

    def __init__(
        self, model: Any, callbacks: Iterable[Any], weights_of: Callable[[Any], list[Any] | None]
    ) -> None:
        self._model, self._weights_of = model, weights_of
        # Holds what it has visited, or a later object could get the same id.
        self._seen: dict[object, Any] = {id(each): each for each in callbacks}

    def from_callback(self, callback: Any, is_leaf: Callable[[Namespace, str], bool]) -> list[Namespace]:
        """`is_leaf` is asked of every name, and says whether to look no further into its value."""
        skipped = _not_state(callback)
        own = {name: each for name, each in vars(callback).items() if name not in skipped}
        found = [Namespace("", own, vars(callback).__setitem__), *self._of_class(type(callback))]
        level = list(found)
        for _ in range(_DEEPEST):
            outer, level = level, []
            for space in outer:
                for name, value in space.values.items():
                    with contextlib.suppress(Exception):  # Proxies and graph tensors raise when looked at.
                        level += () if is_leaf(space, name) else self._inside(f"{space.path}{name}.", value)
            found += level
        return found

    def _is_new(self, key: object, value: Any) -> bool:
        is_new, self._seen[key] = key not in self._seen, value
        return is_new

    def _inside(self, path: str, value: Any) -> Iterator[Namespace]:
        if not self._is_new(id(value), value):
            return
        if value is self._model:
            yield Namespace(path, _public_values(value), functools.partial(setattr, value))
        elif (weights := self._weights_of(value)) is not None:
            yield _numbered(path, tuple(weights))
        elif isinstance(value, types.FunctionType):
            yield from self._of_function(path, value) if is_users(value.__code__.co_filename) else ()
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            yield _numbered(path, (value.__self__,))
        elif isinstance(value, staticmethod | classmethod):
            yield _numbered(path, (value.__func__,))
        elif isinstance(value, functools.partial):
            yield _numbered(path, (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, _CSV_WRITER):  # It has no attribute for its file's `write`.
            yield _numbered(path, tuple(gc.get_referents(value)))
        elif isinstance(value, list | tuple) and len(value) <= _LONGEST:
            yield _numbered(path, value)
        elif isinstance(value, dict) and len(value) <= _LONGEST:
            named = {name: each for name, each in list(value.items()) if isinstance(name, str)}
            yield Namespace(path, named, value.__setitem__)
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, _SEARCHED) or _is_users_class(type(value)):
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                yield Namespace(path, dict(attributes), attributes.__setitem__)
            yield from self._of_class(type(value))

    def _of_class(self, kind: type) -> Iterator[Namespace]:
        for each in kind.__mro__:
            if _is_users_class(each) and self._is_new((id(each), "class"), each):
                yield Namespace(f"{each.__qualname__}.", dict(vars(each)), functools.partial(setattr, each))

    def _of_function(self, path: str, function: types.FunctionType) -> Iterator[Namespace]:
        module = function.__globals__
        names = [name for name in names_in(function.__code__) if self._is_new((id(module), name), module)]
        found = {name: module[name] for name in names if name in module}
        yield Namespace(f"{module.get('__name__')}.", found, module.__setitem__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        enclosed: dict[str, Any] = {}
        for name, cell in cells.items():
            with contextlib.suppress(ValueError):  # The cell is empty.
                enclosed |= {name: cell.cell_contents} if self._is_new(id(cell), cell) else {}
        yield Namespace(path, enclosed, lambda name, value: setattr(cells[name], "cell_contents", value))
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        yield _numbered(f"{path}defaults.", defaults)


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that this code names, in its inner functions too."""
    yield from code.co_names
    for each in code.co_consts:
        yield from names_in(each) if isinstance(each, types.CodeType) else ()


def _not_state(callback: Any) -> tuple[str, ...]:
    """Keras sets `params` for each call, and `callback_files.py` restores a CSVLogger's file."""
    return ("params", "writer", "csv_file") if is_callback(callback, "CSVLogger") else ("params",)


def _public_values(model: Any) -> dict[str, Any]:
    """What callbacks may have put on the model. Keras wraps a list or a dict in a class of its own."""
    found = {}
    for name, value in vars(model).items():
        if not name.startswith(("_", "stop_")):
            kind = next((each for each in (list, dict, set) if isinstance(value, each)), None)
            found[name] = kind(value) if kind else value
    return found


def _numbered(path: str, items: Any) -> Namespace:
    values = {str(at): each for at, each in enumerate(items)}
    return Namespace(path, values, lambda name, value: operator.setitem(items, int(name), value))


def _is_users_class(kind: type) -> bool:
    return is_users(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<built in>")
