"""`--detach`: the launcher goes on in a session of its own, and the command returns once the job runs."""

import os
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable

from launcher.manage.following import Follower
from launcher.records.events import AttemptBegan, PhaseEnded, Queued
from launcher.records.pipes import write_all
from launcher.run_folder import RunFolder, private
from launcher.run_lock import Lock
from launcher.task_logs import LAUNCHER
from launcher.text import printable

_WATCH_S = 3  # after the scripts begin, for an error in their first lines


def detach(folder: RunFolder, lock: Lock, run: Callable[[], int]) -> int:
    """Forks the run into the background, and waits until it starts. Call it before any thread starts."""
    follower = Follower(folder, lambda data: write_all(2, data), from_end=True)
    start = _Start(folder)
    if not (pid := os.fork()):
        os._exit(_go_on_alone(folder, lock, run))
    lock.release()
    code, is_called_off = None, False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal is_called_off
        is_called_off = True
        os.kill(pid, number)

    def is_starting() -> bool:
        nonlocal code
        if (ended := os.waitpid(pid, os.WNOHANG))[0]:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            code = os.waitstatus_to_exitcode(ended[1])
        return code is None and (is_called_off or not start.is_over())

    signal.signal(signal.SIGINT, pass_on)
    follower.follow(is_starting)
    if code is None:
        path = printable(shlex.quote(str(folder.path)))
        print(f"launch: detached. Use `launch logs -f {path}` and `launch stop {path}`", file=sys.stderr)
    if not code:
        write_all(1, os.fsencode(folder.path) + b"\n")
    return 128 - code if code and code < 0 else code or 0


def _go_on_alone(folder: RunFolder, lock: Lock, run: Callable[[], int]) -> int:
    try:
        os.setsid()
        lock.sign()
        nothing = os.open(os.devnull, os.O_RDWR)
        log = private(str(folder.log(LAUNCHER)), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for fd, new in enumerate((nothing, nothing, log)):
            os.dup2(new, fd)
        return run()
    except BaseException:
        traceback.print_exc()
        return 1


class _Start:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._offset = folder, folder.event_log.stat().st_size
        self._seen: dict[float, float] = {}  # when we first saw each attempt run

    def is_over(self) -> bool:
        """Whether the job is running, or is queued, since a queue may take hours."""
        began, is_queued = None, False
        for event in self._folder.events(Queued, AttemptBegan, PhaseEnded, start=self._offset):
            if isinstance(event, PhaseEnded) and event.name == "servers":
                began = self._seen.setdefault(event.time, time.monotonic())
            elif event:
                began, is_queued = None, isinstance(event, Queued)
        return is_queued or (began is not None and time.monotonic() - began >= _WATCH_S)
