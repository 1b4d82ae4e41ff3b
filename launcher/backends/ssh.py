"""Agents through the system's ssh, with the user's own configuration."""

import functools
import math
import random
import re
import select
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence

from launcher.backends.base import Waiter
from launcher.backends.lines import Line, ProcessLine
from launcher.backends.remote import RemoteBackend
from launcher.errors import LaunchError
from launcher.plan import Task
from launcher.records.protocol import Hello
from launcher.spec import Address, Spec
from launcher.spec.address import LOCALHOST
from launcher.text import last_line

_LONGEST_CONNECT_S = 15
_SSH_FAILED = 255
_CURES = {
    "Host key verification failed": "run `ssh {0}` once, and check its key",
    "Permission denied": "`ssh {0}` must work without a password; add a key, or load yours with ssh-add",
}
# sshd drops callers at random once ten have not logged in yet, and behind a jump host they all call one.
_LOGINS_AT_ONCE = 6
_LONGEST_TURN_S = 3  # A host that is down must not hold up the others.
_TRIES = 7
_DROPPED = re.compile(r"exchange_identification|MaxStartups|Connection (closed|reset) by")


class _PacedLine(ProcessLine):
    def __init__(self, command: Sequence[str], turns: threading.Semaphore) -> None:
        super().__init__(command)
        self._turns = turns

    def _output(self) -> Iterator[bytes]:
        for tries in range(1, _TRIES + 1):
            with self._turns:
                if self._is_ended:
                    return
                self.start()
                assert self.process and self.process.stdout
                answer = select.poll()
                answer.register(self.process.stdout, select.POLLIN)
                answer.poll(1000 * _LONGEST_TURN_S)
            yield from super()._output()
            if self._has_spoken or tries == _TRIES or not _was_dropped(*self.ending()):
                return
            time.sleep(random.uniform(0.1, 0.3) * min(2**tries, 12))


def _was_dropped(code: int | None, stderr: str) -> bool:
    is_refusal = any(
        sign in stderr for sign in (*_CURES, "open failed", "Could not resolve", "connect to host")
    )
    return code == _SSH_FAILED and bool(_DROPPED.search(stderr)) and not is_refusal


class SshBackend(RemoteBackend):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._turns = threading.Semaphore(_LOGINS_AT_ONCE)

    def allocate(self, planned: list[Task], waiter: Waiter) -> list[Task]:
        return planned

    def release(self) -> None:
        pass

    def connect(self, machine: str) -> Line:
        if not shutil.which("ssh"):
            raise LaunchError("cannot run ssh. Is it installed?")
        return _PacedLine(self.agent_command(machine), self._turns)

    def shell_command(self, machine: str, command: str) -> str:
        return command if machine == LOCALHOST else shlex.join(["ssh", self._login(machine), command])

    def explain_failure(self, machine: str, code: int | None, stderr: str) -> str:
        if code != _SSH_FAILED:
            return super().explain_failure(machine, code, stderr)
        cure = next((cure for sign, cure in _CURES.items() if sign in stderr), "check that `ssh {0}` works")
        return f"unreachable ({last_line(stderr)}); {cure.format(self._login(machine))}"

    def _login(self, machine: str) -> str:
        return "@".join(filter(None, [self.spec.host(machine).user, machine]))

    def _on_host(self, machine: str, command: list[str]) -> list[str]:
        options = {
            "BatchMode": "yes",  # An unknown key or a password is an error, never a prompt.
            "ConnectTimeout": math.ceil(min(_LONGEST_CONNECT_S, self.spec.start_timeout / 2)),
            "RemoteCommand": "none",
            "ClearAllForwardings": "yes",  # Two connections cannot both forward one port.
            # So that ssh itself ends if the link is cut after the launcher was killed.
            "ServerAliveInterval": math.ceil(self.spec.freeze_timeout / 2),
            "ServerAliveCountMax": 3,
        }
        addresses = (address for job in self.spec.cluster.values() for address in job.addresses)
        as_typed = next(address.host for address in addresses if address.machine == machine)
        _configured_host_name(as_typed)  # Asked now, so that `peer_host` starts no process.
        flags = [f"-o{name}={value}" for name, value in options.items()]
        flags += ["-l", user] if (user := self.spec.host(machine).user) else []
        return ["ssh", "-T", *flags, "--", as_typed, f"exec {shlex.join(command)}"]

    def _remote_name(self, name: str, host: Hello) -> str:
        real_name = _configured_host_name(name)
        return host.hostname if Address(real_name).is_loopback else real_name  # A forwarded port.


@functools.cache
def _configured_host_name(alias: str) -> str:
    """Resolves an alias of the user's ssh configuration, which the other hosts do not know."""
    settings = subprocess.run(
        ["ssh", "-G", "--", alias], capture_output=True, errors="replace", stdin=subprocess.DEVNULL
    )
    lines = (line.partition(" ") for line in settings.stdout.splitlines())
    return next((value for name, _, value in lines if name == "hostname"), alias)
