"""What `launcher.span` returns: a context manager, and a decorator for any kind of function."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

from launcher.task.tracing import recorder as recording
from launcher.task.tracing.pace import local
from launcher.task.tracing.steps import Timed

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Span:
    def __init__(self, name: str, items: float) -> None:
        self._name, self._items = name, items
        self._open: list[Timed | None] = []

    def __enter__(self) -> None:
        self._open.append(self._begin())

    def __exit__(self, *error: object) -> None:
        if timed := self._open.pop():
            timed.__exit__()

    def __call__(self, function: _Function) -> _Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with Span(self._name, self._items):
                return function(*args, **kwargs)

        async def await_it(*args: Any, **kwargs: Any) -> Any:
            with Span(self._name, self._items):
                return await function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            inner, work = function(*args, **kwargs), _Work(self._begin())
            resume, given = inner.send, None
            try:
                while True:
                    with work:
                        item = resume(given)
                    try:
                        resume, given = inner.send, (yield item)
                    except BaseException as error:  # GeneratorExit too
                        resume, given = inner.throw, error
            except StopIteration as stop:
                return stop.value
            finally:
                work.end()

        async def generate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            inner, work = function(*args, **kwargs), _Work(self._begin())
            resume, given = inner.asend, None
            try:
                while True:
                    with work:
                        item = await resume(given)
                    try:
                        resume, given = inner.asend, (yield item)
                    except BaseException as error:
                        resume, given = inner.athrow, error
            except StopAsyncIteration:
                return
            finally:
                work.end()

        wrappers: dict[Callable[[Any], bool], Callable[..., Any]] = {
            inspect.iscoroutinefunction: await_it,
            inspect.isgeneratorfunction: generate,
            inspect.isasyncgenfunction: generate_async,
        }
        wrapper = next((each for fits, each in wrappers.items() if fits(function)), call)
        return cast(_Function, functools.wraps(function)(wrapper))

    def _begin(self) -> Timed | None:
        if recorder := recording.active:
            return Timed(recorder, recorder.names.step("span", self._name), self._items).__enter__()
        return None


class _Work:
    """A generator's own time, without that of whoever takes its items."""

    def __init__(self, timed: Timed | None) -> None:
        self._timed, self._nanoseconds = timed, 0

    def __enter__(self) -> None:
        self._resumed = local.pace.now()

    def __exit__(self, *error: object) -> None:
        self._nanoseconds += local.pace.now() - self._resumed

    def end(self) -> None:
        if self._timed:
            self._timed.end(self._nanoseconds)
