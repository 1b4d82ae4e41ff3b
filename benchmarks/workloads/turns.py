"""Lets a benchmark run a job in short turns. `taking_turns.py` is the benchmark's side."""

import contextlib
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Client

UNTIMED, TIMED = 5, 15  # steps of a turn. The first ones use up what was prefetched in the pause.


def serve(train: Callable[[str, Callable[[], bool]], None]) -> None:
    """`train(job, goes_on)` calls `goes_on` after each step, and ends when that returns False."""
    with Client(os.environ["TURNS_SOCKET"]) as benchmark:
        ends: list[float] = []

        def goes_on() -> bool:
            ends.append(time.perf_counter())
            if len(ends) < UNTIMED + TIMED:
                return True
            benchmark.send((ends[-1] - ends[-1 - TIMED]) / TIMED)
            ends.clear()
            cores = benchmark.recv()  # None ends the job, and an empty list leaves it where it is.
            for thread in os.listdir("/proc/self/task") if cores else ():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cores)
            return cores is not None

        while job := benchmark.recv():
            train(job, goes_on)
