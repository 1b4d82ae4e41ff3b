"""A host's end of the transfers. They run on a thread of their own, so the agent goes on answering."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from launcher.records.events import Message
from launcher.records.protocol import Finish, Sent
from launcher.staging.stage import Stage
from launcher.staging.transfer import Failed, Receiver, Sender, ToReceiver, ToSender


class Files:
    def __init__(self, stage: Stage, send: Callable[[Message], None]) -> None:
        self.stage = stage
        self._receiver, self._sender = Receiver(stage, send), Sender(0, send)
        self._thread = ThreadPoolExecutor(1)

    def hear(self, message: ToReceiver | ToSender) -> None:
        if isinstance(message, ToSender):
            return self._sender.hear(message)
        self._thread.submit(self._receiver.take, message)
        if isinstance(message, Sent):
            self._thread.submit(self.stage.tidy_up)

    def finish(self, then: Callable[[Finish], None]) -> None:
        """Sends the job's output, if there is a stage, and calls back with the answer to Finish."""
        self._thread.submit(lambda: then(self._send_output()))

    def close(self) -> None:
        self._sender.call_off()
        self._thread.shutdown(cancel_futures=True)
        with contextlib.suppress(OSError):  # What cannot be read stays.
            self.stage.remove(unless_needed=True)

    def _send_output(self) -> Finish:
        try:
            if self.stage.is_filled:
                self._sender.run(self.stage.output)
            self.stage.remove()
        except (OSError, Failed) as error:
            return Finish(str(error))
        return Finish()
