"""Signals during a `fit`. Each asks for a snapshot at the end of the step."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

_DEFERRED = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_WATCHED = (*_DEFERRED, signal.SIGUSR1, signal.SIGUSR2)


class FitSignals:
    def __init__(self, can_wait: Callable[[], bool]) -> None:
        self.is_asked = False
        self.has_reached_script = False
        self.scripts_handlers: list[Any] = []
        self._can_wait, self._deferred = can_wait, 0
        self._ours: list[Any] = []
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Defers SIGINT and SIGTERM until `obey`. The script's own handlers don't wait."""
        with self._undo:
            self.wrap_handlers()
            yield
        self.obey()

    def wrap_handlers(self) -> None:
        """Wraps those that are not wrapped yet. A callback may set its own as training begins."""
        for number in _WATCHED:
            own = signal.getsignal(number)
            if number in _DEFERRED and own == _DEFERRED[number]:
                self._wrap(number, own, is_scripts=False)
            elif callable(own) and own not in self._ours:
                self.scripts_handlers.append(own)
                self._wrap(number, own, is_scripts=True)

    def obey(self) -> None:
        """Does what a deferred signal would have done."""
        number, self._deferred, self.is_asked = self._deferred, 0, False
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        if number:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _wrap(self, number: int, own: Any, is_scripts: bool) -> None:
        def handle(number: int, frame: Any) -> None:
            was_asked, self.is_asked = self.is_asked, True
            if is_scripts:
                self.has_reached_script = True
                own(number, frame)
                return
            self._deferred = number
            # Only a second Ctrl-C means haste: Slurm sends SIGTERM twice at its time limit.
            if (was_asked and number == signal.SIGINT) or not self._can_wait():
                self.obey()

        def unwrap() -> None:
            if signal.getsignal(number) is handle:
                signal.signal(number, own)

        self._ours.append(handle)
        self._undo.callback(unwrap)
        signal.signal(number, handle)
