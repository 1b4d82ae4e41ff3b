"""Agents on this machine. The other backends change a few of these answers."""

import sys
from collections.abc import Callable, Mapping

from launcher.protocol import Hello
from launcher.spec import Address, Spec
from launcher.spec.address import LOCALHOST


def agent_code(patience_s: float) -> str:
    # Not `-m`: the working directory must not shadow a module.
    return (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"from launcher.agent.main import main; main(float({str(patience_s)!r}))"
    )


class Backend:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def allocate(self, keep_waiting: Callable[[str], bool]) -> list[str]:
        """The nodes for counted tasks. While it waits, it passes its status to `keep_waiting`."""
        return []

    def release(self) -> None:
        pass

    def agent_command(self, machine: str) -> list[str]:
        # The pipe closes if the launcher dies, so silence only means that it was suspended.
        return [sys.executable, "-c", agent_code(float("inf"))]

    def peer_host(self, address: Address, hosts: Mapping[str, Hello]) -> str:
        """The name under which the other tasks reach a task."""
        is_closed = self.spec.backend != "attach" and not self.spec.expose
        return LOCALHOST if is_closed and not address.is_loopback else address.host

    def explain_failure(self, machine: str, code: int | None, stderr: str) -> str:
        """Why an agent never said hello."""
        last_line = (stderr.strip().splitlines() or [f"exit code {code}"])[-1]
        return f"cannot start the agent: {last_line}"
