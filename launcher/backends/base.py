"""What a back end answers. These are the answers for this machine; the others change a few."""

import shlex
import socket
import sys
from collections.abc import Callable, Mapping

from launcher.plan import Task
from launcher.protocol import Hello
from launcher.spec import Address, Spec
from launcher.spec.address import LOCALHOST

# Not `-m`: the working directory must not shadow a module.
_AGENT = "import sys; sys.path[:] = filter(None, sys.path); from launcher.agent.main import main; main()"


class Backend:
    # Its scheduler signals every process of a job at once, and may do so twice.
    signals_every_process = False
    counted_tasks_run_on = ""  # if not on this machine

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def allocate(self, keep_waiting: Callable[[str], bool]) -> list[str]:
        """The nodes for counted tasks. While it waits, it passes any news to `keep_waiting`."""
        return []

    def release(self) -> None:
        pass

    def agent_command(self, machine: str) -> list[str]:
        if machine == LOCALHOST:
            # The pipe closes if the launcher dies, so silence only means that it was suspended.
            return [sys.executable, "-c", _AGENT, "inf"]
        python = self.spec.host(machine).python
        if python is None:
            own = shlex.quote(sys.executable)
            python = f'"$(test -x {own} && echo {own} || echo python3)"'
        else:
            python = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
        arguments = shlex.join(["-c", _AGENT, str(self.spec.freeze_timeout)])
        return self._on_host(machine, ["sh", "-c", f"exec {python} {arguments}"])

    def peer_host(self, task: Task, hosts: Mapping[str, Hello]) -> str:
        """The name under which the other tasks reach a task."""
        assert task.address
        if chosen := self.spec.host(task.machine).address:
            return Address.parse(chosen).host
        if set(hosts) == {LOCALHOST}:
            keeps_name = self.spec.attaches or self.spec.expose or task.address.is_loopback
            return task.address.host if keeps_name else LOCALHOST
        if task.machine != LOCALHOST:
            return self._remote_name(task.address.host, hosts[task.machine])
        if not task.address.is_loopback:
            return task.address.host
        seen_as = (Address(host.caller) for host in hosts.values() if host.caller)
        # Through a jump host, the caller that they see is not us.
        ours = (each.host for each in seen_as if each.machine == LOCALHOST and not each.is_loopback)
        return next(ours, socket.gethostname())

    def explain_failure(self, machine: str, code: int | None, stderr: str) -> str:
        """Why an agent never said hello, and the fix."""
        last_line = (stderr.strip().splitlines() or [f"exit code {code}"])[-1]
        if "No module named" in last_line:
            return f"tf-launch is not installed ({last_line}); install it, or set `python` in the spec"
        if code in (126, 127):
            return f"has no such Python ({last_line}); set `python` in the spec"
        return f"cannot start the agent: {last_line}"

    def _on_host(self, machine: str, command: list[str]) -> list[str]:
        raise AssertionError(
            f"the spec's reader lets no {self.spec.backend} cluster start tasks on {machine}"
        )

    def _remote_name(self, name: str, host: Hello) -> str:
        return name
