"""What is known of each task in one attempt."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher import protocol
from launcher.events import Exited, Joining, Message, Started
from launcher.plan import Task
from launcher.spec import Address
from launcher.supervisor.links import Link
from launcher.supervisor.output import TaskOutput


@dataclass
class Member:
    task: Task
    link: Link
    output: TaskOutput
    address: Address | None = None
    spawned: bool = False
    started: bool = False
    ready: bool = False
    listening: bool = False
    serving: bool = False  # it only answers its peers, so it is stopped last
    lingering: bool = False  # its script is over, but its server is still up
    frozen: bool = False
    joining: Joining | None = None
    raised: protocol.Raised | None = None
    exit: Exited | None = None
    peak_mb: float = 0

    @property
    def is_script(self) -> bool:
        return self.task.run == "script"

    @property
    def is_alive(self) -> bool:
        return self.spawned and self.exit is None and self.link.is_up

    @property
    def is_working(self) -> bool:
        return self.is_script and self.is_alive and not (self.serving or self.lingering or self.frozen)

    def tell(self, message: Message) -> None:
        if self.is_alive:
            message.task = self.task.name
            self.link.send(message)

    def update(self, message: Message) -> None:
        match message:
            case Started():
                self.started, self.ready = True, self.is_script
            case protocol.Ready():
                self.ready = True
            case protocol.Listening():
                self.listening = True
            case protocol.Serving():
                self.serving = True
            case protocol.Lingering():
                self.lingering = True
            case protocol.Lost():
                self.frozen = True
            case Joining():
                self.joining = None if message.done else message
            case protocol.Raised():
                self.raised = message
            case Exited():
                self.exit = message


class Roster(dict[str, Member]):
    def where(self, condition: Callable[[Member], object]) -> list[Member]:
        return [member for member in self.values() if condition(member)]

    def server_addresses(self) -> list[str]:
        return [str(member.address) for member in self.values() if member.address and not member.is_script]
