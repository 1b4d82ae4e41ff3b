"""`launch fetch`: the files that a run has left on its hosts."""

import contextlib
import queue
from collections.abc import Sequence

from launcher import backends
from launcher.errors import CLUSTER_FAILED
from launcher.manage import resuming
from launcher.run_folder import RunFolder
from launcher.run_lock import Lock
from launcher.spec import parse
from launcher.staging.downloads import Downloads
from launcher.supervisor.console import Console
from launcher.supervisor.fetching import Fetching
from launcher.supervisor.links import Inbox
from launcher.supervisor.signals import Signals


def fetch(folder: RunFolder, settings: Sequence[str]) -> int:
    """Fetches the run's files, and returns the exit code."""
    with contextlib.ExitStack() as ending:
        ending.callback(Lock(folder).release)
        console = Console(quiet=False, verbose=False)
        ending.callback(console.close, lambda: True)
        downloads = Downloads(folder, console.say, is_lasting=True)
        if not downloads.stages:
            console.say(f"no host has kept files of {folder.path}")
            return 0
        began = resuming.last_command(folder)
        folder.follow()
        spec = parse(began.spec.encode(), f"the spec of {folder.path}", settings)
        backend = backends.for_spec(spec)
        inbox: Inbox = queue.SimpleQueue()
        signals = Signals(lambda message: inbox.put((None, message)), backend.signals_every_process)
        signals.install()

        def keep_waiting(status: str) -> bool:
            if status:
                console.say(status)
            return not signals.first

        ending.callback(backend.release)
        backend.revisit(list(downloads.stages), backends.Waiter(keep_waiting, console.warn))
        if not signals.first:
            Fetching(backend, inbox, downloads, console).run(list(downloads.stages))
        for text in downloads.close():
            console.warn(text)
        return 128 + signals.first if signals.first else CLUSTER_FAILED * bool(downloads.stages)
