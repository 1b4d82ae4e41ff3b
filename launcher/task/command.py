"""Replacing the task's process with a command, for `--no-python`."""

import errno
import os
import signal
import threading

from launcher.records.protocol import Go, Raised
from launcher.task.channel import Channel
from launcher.text import encodable

_CURES = {
    errno.ENOENT: "Check its name, and that its #! line names a program and has no Windows line end.",
    errno.EACCES: "Make it executable with chmod +x, or run it through bash.",
    errno.ENOEXEC: "Begin it with a line such as #!/bin/sh, or run it through bash.",
}


def run(words: list[str], channel: Channel) -> None:
    go = threading.Event()
    channel.handlers[Go] = lambda _: go.set()
    channel.listen_in_background()
    go.wait()
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except OSError as error:
        code = 127 if error.errno == errno.ENOENT else 126
        reason = encodable(f"cannot run {words[0]}: {error.strerror}")
        channel.send(Raised(code, reason, "", from_peer=False, advice=_CURES.get(error.errno or 0)))
        os._exit(code)
