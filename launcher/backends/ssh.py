"""Agents through the system's ssh, with the user's own configuration."""

import functools
import math
import shlex
import subprocess

from launcher.backends.base import Backend
from launcher.protocol import Hello
from launcher.spec import Address

_LONGEST_CONNECT_S = 15
_SSH_FAILED = 255
_CURES = {
    "Host key verification failed": "run `ssh {0}` once, and check its key",
    "Permission denied": "`ssh {0}` must work without a password; add a key, or load yours with ssh-add",
}


class SshBackend(Backend):
    def explain_failure(self, machine: str, code: int | None, stderr: str) -> str:
        if code != _SSH_FAILED:
            return super().explain_failure(machine, code, stderr)
        login = "@".join(filter(None, [self.spec.host(machine).user, machine]))
        cure = next((cure for sign, cure in _CURES.items() if sign in stderr), "check that `ssh {0}` works")
        return f"unreachable ({''.join(stderr.strip().splitlines()[-1:])}); {cure.format(login)}"

    def _on_host(self, machine: str, command: list[str]) -> list[str]:
        options = {
            "BatchMode": "yes",  # An unknown key or a password is an error, never a prompt.
            "ConnectTimeout": math.ceil(min(_LONGEST_CONNECT_S, self.spec.start_timeout / 2)),
            "RemoteCommand": "none",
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
    """The other hosts do not know the aliases in this user's ssh configuration."""
    settings = subprocess.run(
        ["ssh", "-G", "--", alias], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    lines = (line.partition(" ") for line in settings.stdout.splitlines())
    return next((value for name, _, value in lines if name == "hostname"), alias)
