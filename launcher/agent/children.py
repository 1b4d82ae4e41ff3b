"""One task's process and its pipes, from the agent's side."""

import contextlib
import functools
import os
import queue
import selectors
import socket
import termios
import tty
from collections.abc import Callable

from launcher.agent.relay import OutputRelay
from launcher.program import Home
from launcher.records import pipes, protocol
from launcher.records.events import Message, Started
from launcher.task.orders import Descriptors


class Child:
    def __init__(
        self,
        process: protocol.Process,
        order: protocol.Spawn,
        selector: selectors.BaseSelector,
        send: Callable[[Message], None],
    ) -> None:
        self.process, self.freeze_timeout = process, order.freeze_timeout
        self.is_command = self.is_script and order.script_kind == "command"
        self.is_stopping = False
        self._order = order
        self.pid: int | None = None
        self.exited = False
        self.stacks: queue.SimpleQueue[protocol.Stacks] = queue.SimpleQueue()
        self._selector, self._send = selector, send
        self._lines = pipes.Lines()
        self._channel, far_channel = socket.socketpair()
        self.dumps, far_dumps = socket.socketpair()  # of faulthandler
        self._relays: dict[protocol.Stream, OutputRelay] = {}
        far_streams = []
        for stream in ("stdout", "stderr"):
            near, far = _pipe(order.terminals.get(stream) if process.lead else None)
            os.set_blocking(near, False)
            self._relays[stream] = OutputRelay(process.task, stream, near, selector, send)
            far_streams.append(far)
        self.far_ends = Descriptors(far_channel.detach(), far_streams[0], far_streams[1], far_dumps.detach())
        selector.register(self._channel, selectors.EVENT_READ, self.listen)

    @property
    def is_script(self) -> bool:
        return self.process.args is not None

    @functools.cached_property
    def home(self) -> Home:
        return self._order.home(self.process)

    def has_others_in_group(self) -> bool:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.pid:
                os.killpg(self.pid, 0)
                return True
        return False

    def obey(self, order: Message) -> None:
        match order:
            case protocol.Signal():
                self.is_stopping |= order.number not in protocol.USER_SIGNALS
                self.signal(order.number)
            case protocol.Written():
                self._relays[order.stream].written(order.count)
            case protocol.CloseStdout():
                self._relays["stdout"].close()
            case _:
                self.tell(order)

    def signal(self, number: int, alone: bool = False) -> None:
        """Signals the task's process group, as a terminal would. SIGUSR1 and 2 go to the task alone."""
        if self.pid and not self.exited:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.kill if alone or number in protocol.USER_SIGNALS else os.killpg)(self.pid, number)

    def tell(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # Dead or frozen, which is reported elsewhere.
            self._channel.send(protocol.encode(message), socket.MSG_DONTWAIT)

    def listen(self) -> bool:
        """Forwards the task's messages to the supervisor. Returns False if there were none."""
        try:
            chunk = self._channel.recv(1 << 18, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            chunk = b""
        if not chunk:
            self._stop_listening()
        for line in filter(None, self._lines.feed(chunk)):
            match message := protocol.decode_from_task(line, self.process.task):
                case Started() if self.pid or self.exited:
                    continue
                case Started():
                    self.pid = message.pid
                case protocol.Stacks():
                    self.stacks.put(message)
                    continue
                case protocol.Raised():
                    self.drain()  # What it printed before the error comes before the error.
            self._send(message)
        return bool(chunk)

    def drain(self) -> None:
        for relay in self._relays.values():
            relay.drain()

    def close(self) -> None:
        self.exited = True
        self.drain()
        for relay in self._relays.values():
            relay.close()
        self._stop_listening()
        self._channel.close()
        self.dumps.close()

    def _stop_listening(self) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(self._channel)


def _pipe(terminal: tuple[int, int] | None) -> tuple[int, int]:
    if terminal is None:
        return os.pipe()
    near, far = os.openpty()
    tty.setraw(far)  # The user's own terminal translates line ends.
    termios.tcsetwinsize(far, (terminal[1], terminal[0]))
    return near, far
