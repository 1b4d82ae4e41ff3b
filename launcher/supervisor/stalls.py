"""Noticing scripts that wait for something that will not come."""

import re
import socket
import time
from collections.abc import Callable
from pathlib import Path

import launcher
from launcher import protocol
from launcher.spec import Address, Spec
from launcher.spec.address import LOCALHOST
from launcher.supervisor.blame import Fault
from launcher.supervisor.roster import Member, Roster
from launcher.text import duration, listing, short_name

_SUSPECT_AFTER_S = 5
_STACKS_TAKE_S = 1
_OUR_FRAME = re.compile(
    rf'^  File "(<string>|.*/{Path(launcher.__file__).parent.name}/task/[\w/]+\.py)".*\n?', re.M
)


class StallWatch:
    def __init__(self, spec: Spec, roster: Roster, notice: Callable[[str], None]) -> None:
        self._spec, self._roster, self._notice = spec, roster, notice
        self._stacks_due: float | None = None
        self.saw_progress()

    def saw_progress(self) -> None:
        self._last_progress, self._patience_s = time.monotonic(), self._spec.stall_notice

    def check(self) -> Fault | None:
        self._check_silence()
        for member in self._roster.where(lambda member: member.joining and member.is_alive):
            if fault := self._check_joining(member):
                return fault
        return None

    def _check_joining(self, member: Member) -> Fault | None:
        assert member.joining
        now = time.time()
        waited_s, name = now - member.joining.time, member.task.name
        if waited_s < min(_SUSPECT_AFTER_S, self._spec.start_timeout):
            return None
        is_late = waited_s >= self._spec.start_timeout
        owners = {
            (each.address.machine, each.address.port): each for each in self._roster.values() if each.address
        }
        for text in member.joining.addresses:
            try:
                address = Address.parse(text)
            except ValueError:
                continue
            is_own_host = address.is_loopback
            owner = owners.get((address.machine, address.port))
            if is_own_host and member.task.machine != LOCALHOST:
                here = self._roster.where(lambda each: each.task.machine == member.task.machine)
                owner = next(
                    (each for each in here if each.address and each.address.port == address.port), None
                )
            if owner is None or (owner is member and not member.listening):
                is_local = is_own_host and member.task.machine == LOCALHOST
                if is_local and _accepts(address):
                    continue
                if is_late or is_local:
                    return Fault(name, f"cannot join its cluster: there is no server at {text}", now)
                self._notice(f"{name} is still dialling {text}, where the spec has no server")
        # Any task that is absent blocks them all, whichever one was dialled.
        missing = self._roster.where(
            lambda each: (
                each.is_script and each.address and not each.listening and each.task.job != "evaluator"
            )
        )
        if gone := [each for each in missing if each.exit and now - each.exit.time > _SUSPECT_AFTER_S]:
            return Fault(
                gone[0].task.name, f"exited without starting its server, and {name} waits for it", now
            )
        if missing and is_late:
            return never_ready(missing, self._spec.start_timeout, f"{name} waits for it to join the cluster")
        return None

    def _check_silence(self) -> None:
        now = time.monotonic()
        scripts = self._roster.where(lambda member: member.is_script and member.is_alive)
        if self._stacks_due is None and now - self._last_progress >= self._patience_s:
            self._patience_s *= 4
            self._silent_s, self._stacks_due = now - self._last_progress, now + _STACKS_TAKE_S
            for member in scripts:
                member.output.stack = b""
                member.tell(protocol.ShowStack())
        elif self._stacks_due and now >= self._stacks_due:
            self._stacks_due = None
            places: dict[str, list[str]] = {}
            for member in scripts:
                places.setdefault(_readable(member.output.stack), []).append(short_name(member.task.name))
            self._notice(
                f"no step has ended and nothing was printed for {duration(self._silent_s * 1000)}. "
                "The run goes on. Python stacks, innermost call first:"
                + "".join(f"\n{listing(names)}\n{stack}" for stack, names in places.items())
            )


def never_ready(missing: list[Member], timeout: float, more: str = "") -> Fault:
    names = listing([member.task.name for member in missing], 20)
    reason = f"never became ready within {timeout:g} s{'; ' + more if more else ''}. Missing: {names}"
    cure = "If it is only slow, raise `start_timeout` in the spec."
    if missing[0].task.run == "attached":
        cure = (
            f"Nothing answers at {missing[0].address}. Start its server first, such as with `launch serve`."
        )
    return Fault(missing[0].task.name, reason, time.time(), diagnosis=cure)


def _accepts(address: Address) -> bool:
    try:
        socket.create_connection((address.host, address.port or 0), timeout=0.2).close()
    except OSError:
        return False
    return True


def _readable(dump: bytes) -> str:
    """faulthandler's dump without our thread and our frames. The main thread comes last in it."""
    threads = dump.decode(errors="replace").strip().split("\n\n")[::-1]
    stacks = [
        _OUR_FRAME.sub("", text.partition("\n")[2]).rstrip() for text in threads if "in listen" not in text
    ]
    return "\n  and in another thread:\n".join(dict.fromkeys(filter(None, stacks))) or "  (no answer)"
