"""Who holds a run folder. The kernel drops the lock with its launcher, however that ends."""

import contextlib
import fcntl
import os
import socket
import time

import msgspec
import psutil

from launcher.errors import InputError
from launcher.run_folder import RunFolder, private

_PATIENCE_S = 1  # Whoever asks whether a run is live holds the lock for a moment.


class Holder(msgspec.Struct):
    host: str
    pid: int
    created: float

    def process(self) -> psutil.Process | None:
        """The holder's process, if it is on this machine and its pid has not been reused."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.host == socket.gethostname() and abs(process.create_time() - self.created) < 1:
                return process if process.status() != psutil.STATUS_ZOMBIE else None
        return None


class Lock:
    def __init__(self, folder: RunFolder) -> None:
        try:
            self._fd = private(str(folder.lock_file), os.O_RDWR | os.O_CREAT)
        except OSError as error:
            raise InputError(f"cannot write in {folder.path}: {error.strerror}") from None
        deadline = time.monotonic() + _PATIENCE_S
        while not _try(folder, self._fd, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                who = f" (pid {found.pid} on {found.host})" if (found := holder(folder)) else ""
                raise InputError(f"{folder.path} is still running{who}. To end it: launch stop {folder.path}")
            time.sleep(0.05)
        folder.stop_request.unlink(missing_ok=True)
        self.sign()

    def sign(self) -> None:
        own = Holder(socket.gethostname(), os.getpid(), psutil.Process().create_time())
        with contextlib.suppress(OSError):  # The event log reports a full disk.
            os.pwrite(self._fd, msgspec.json.encode(own).ljust(400), 0)

    def release(self) -> None:
        os.close(self._fd)


def holder(folder: RunFolder) -> Holder | None:
    """The launcher that held the lock last. It may have ended since."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(folder.lock_file.read_bytes(), type=Holder)
    return None


def is_live(folder: RunFolder) -> bool:
    try:
        with folder.lock_file.open("rb") as file:
            return not _try(folder, file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def _try(folder: RunFolder, fd: int, how: int) -> bool:
    try:
        fcntl.flock(fd, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some cluster file systems have no locks.
        return not ((found := holder(folder)) and found.process())
    return True
