"""Wrapping functions of TensorFlow and Keras, in ways that can be taken back."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]


class _Changes(threading.local):
    undo: contextlib.ExitStack | None = None


_changes = _Changes()


def replace(owner: Any, name: str, value: object) -> None:
    if _changes.undo and name in vars(owner):
        _changes.undo.callback(setattr, owner, name, vars(owner)[name])
    elif _changes.undo:
        _changes.undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def around(owner: object, name: str) -> Callable[[Function], Function]:
    """Replaces `owner.name` with the decorated function, which gets the original as its first argument."""

    def install(wrapper: Function) -> Function:
        replace(owner, name, wrapped(getattr(owner, name), wrapper))
        return wrapper

    return install


def overriders(bases: tuple[type, ...], name: str) -> list[type]:
    """The classes, from `bases` down, that define a method."""

    def family(parent: type) -> Iterator[type]:
        yield parent
        children: list[type] = parent.__subclasses__()
        for child in children:
            yield from family(child)

    classes = dict.fromkeys(each for base in bases for each in family(base))
    return [each for each in classes if name in vars(each) or (each in bases and hasattr(each, name))]


def wrapped(original: Function, wrapper: Function) -> Function:
    @functools.wraps(original, updated=("__dict__",) if inspect.isfunction(original) else ())
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(call)["autograph_info__"] = None  # Or AutoGraph would rewrite the wrapper as the user's code.
    with contextlib.suppress(TypeError, ValueError):  # Keras reads signatures without unwrapping.
        vars(call)["__signature__"] = inspect.signature(original)
    return call


@contextlib.contextmanager
def temporary() -> Iterator[contextlib.ExitStack]:
    """What this thread replaces inside the block is put back after it."""
    outer = _changes.undo
    with contextlib.ExitStack() as _changes.undo:
        try:
            yield _changes.undo
        finally:
            _changes.undo = outer


def install(hook: Callable[[], None]) -> None:
    """Calls `hook`. If that raises, whatever it has replaced is put back."""
    with temporary() as changes:
        hook()
        changes.pop_all()
