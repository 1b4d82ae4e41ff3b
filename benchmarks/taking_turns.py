"""Jobs that take short turns, so that all meet the same drift in the machine's speed."""

import contextlib
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from socket import AF_UNIX, socket

from measure import Command


class Contestant:
    """A command whose `scripts` processes use `workloads/turns.py`. It sleeps between its turns."""

    def __init__(self, command: Command, scripts: int = 1) -> None:
        self._command, self._count = command, scripts
        self.cores: list[int] = []  # It moves to the next of these at each turn.

    def __enter__(self) -> "Contestant":
        with contextlib.ExitStack() as stack:
            address = Path(stack.enter_context(tempfile.TemporaryDirectory()), "turns")
            self._log = stack.enter_context(tempfile.TemporaryFile("w+"))
            with socket(AF_UNIX) as listener:
                listener.bind(str(address))
                listener.listen()
                listener.settimeout(120)
                launch, *rest = self._command
                self._process = stack.enter_context(
                    subprocess.Popen(
                        [launch, f"--set=env.TURNS_SOCKET={address}", *rest],
                        stdin=subprocess.DEVNULL,
                        stdout=self._log,
                        stderr=self._log,
                    )
                )
                with self._showing_its_errors():
                    self._scripts = [Connection(listener.accept()[0].detach()) for _ in range(self._count)]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._process.terminate() if error else self.tell(None)
        self._stack.close()

    def tell(self, message: object) -> None:
        for script in self._scripts:
            script.send(message)

    def step_s(self, job: str = "") -> float:
        """Gives it a turn, with which a new job may begin."""
        self.cores = self.cores[1:] + self.cores[:1]
        with self._showing_its_errors():
            self.tell(job or self.cores[:1])
            return float(sum(script.recv() for script in self._scripts) / self._count)

    @contextlib.contextmanager
    def _showing_its_errors(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            self._process.terminate()
            self._process.wait()
            self._log.seek(0)
            sys.exit(f"{self._command} failed:\n{self._log.read()[-3000:]}")


def step_times(contestants: Mapping[str, Contestant], job: str, turns: int) -> dict[str, list[float]]:
    """Each one's seconds a step, turn by turn, after two turns to warm up."""
    for each in contestants.values():
        each.step_s(job)
        each.step_s()
    times: dict[str, list[float]] = {name: [] for name in contestants}
    dice = random.Random(0)
    for _ in range(turns):
        for name in dice.sample(list(contestants), len(contestants)):
            times[name].append(contestants[name].step_s())
    for each in contestants.values():
        each.tell(None)
    return times
