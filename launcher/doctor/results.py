"""What an examination has found out."""

from dataclasses import dataclass, field

from launcher.doctor.pairs import Pair
from launcher.plan import Task
from launcher.records import protocol
from launcher.records.events import Clock

_FAST_ENOUGH = 500e6  # bytes a second. Past that, one connection measures the processors more than the link.
_SLOW = 15e6  # a little over 100 Mbit/s
_TIMES_SLOWER = 5


@dataclass
class HostResult:
    name: str
    tasks: list[Task]
    hello: protocol.Hello | None = None
    reserved: protocol.Reserved | None = None
    survey: protocol.Surveyed | None = None
    clock: Clock | None = None
    devices: dict[str, protocol.Devices] = field(default_factory=dict)  # by the task's name in the spec
    address: str = ""  # under which its peers know it
    problem: str = ""  # why it is down

    @property
    def gpus(self) -> list[str]:
        """The names of the GPUs that any of the host's tasks sees."""
        by_id: dict[str, str] = {}
        for each in self.devices.values():
            ids = map(str, range(len(each.gpus))) if each.visible is None else each.visible.split(",")
            by_id |= zip(ids, each.gpus, strict=False)
        return list(by_id.values())


@dataclass
class Results:
    hosts: dict[str, HostResult]
    versions: dict[str, str | None]  # this machine's, of the packages that must match
    is_on_loopback: bool
    links: dict[Pair, protocol.Dialled] = field(default_factory=dict)
    attached: dict[str, protocol.AttachedServer] = field(default_factory=dict)  # by task
    failures: list[str] = field(default_factory=list)  # of tasks and of the all-reduce
    all_reduce: tuple[int, float] | None = None  # the tasks that got the right sum, and its seconds

    @property
    def usual_rate(self) -> float:
        """The upper quartile of the bandwidths, since one slow host of three is in most of the links."""
        rates = sorted(each.bytes_per_s for each in self.links.values() if each.bytes_per_s)
        return rates[len(rates) * 3 // 4] if rates else 0

    @property
    def slow_links(self) -> list[Pair]:
        least = max(_SLOW, min(_FAST_ENOUGH, self.usual_rate / _TIMES_SLOWER))
        return [pair for pair, each in self.links.items() if each.bytes_per_s and each.bytes_per_s < least]
