"""Reporting the exception that ended a script."""

import re
import sys
import traceback
import types
from pathlib import Path

from launcher import program
from launcher.program import Home
from launcher.records.protocol import Raised
from launcher.task import frames
from launcher.task.channel import Channel
from launcher.text import encodable, headline

_OUR_FOLDERS = tuple(
    str(Path(__file__).parents[1] / name) for name in ("task", "data_parallel", "collectives", "internals")
)
# TensorFlow's messages quote the stack at which an op was made.
_OUR_QUOTED_FRAME = re.compile(
    rf"""^  File "(<string>|({"|".join(map(re.escape, _OUR_FOLDERS))})/.*)", line .*\n\n""", re.MULTILINE
)
_PEER_ERRORS = {"AbortedError", "CancelledError", "DeadlineExceededError", "UnavailableError"}
_PEER_WORDS = (
    "Collective ops is aborted",
    "mismatch in the collective",
    "oordination service",
    "GRPC error information",
    "Socket closed",
)


def report(error: BaseException, code: int, channel: Channel, home: Home) -> None:
    """Sends the error to the supervisor, which shows only the traceback that it finds to be the cause."""
    _hide_our_frames(error)
    text = "".join(traceback.format_exception(error))
    if sys.excepthook is not sys.__excepthook__ or not channel.connected:
        sys.excepthook(type(error), error, error.__traceback__)
    # A collective in a `finally` fails because of the error before it, and that one is the cause.
    if _is_from_peer(error, text) and "mismatch in the collective" in text:
        earlier: BaseException | None = error
        while earlier and _is_from_peer(earlier, text):
            earlier = earlier.__context__
        if earlier:  # TensorFlow leaves it out of the traceback.
            _hide_our_frames(error := earlier)
            text = "".join(traceback.format_exception(error))
    name, message, from_peer = type(error).__name__, headline(str(error)), _is_from_peer(error, text)
    summary = f"raised {name}: {message}" if message else f"raised {name}"
    stack = [
        frames.frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name, home)
        for frame, line in list(traceback.walk_tb(error.__traceback__))[:-200:-1]
    ]
    text = _OUR_QUOTED_FRAME.sub("", text)[-200_000:]
    channel.send(
        Raised(code, encodable(summary[:300]), encodable(text), from_peer, stack, _advice(error, home))
    )


def _advice(error: BaseException, home: Home) -> str | None:
    """How to run a package's file as a module, if starting it as a script has caused this error."""
    if not isinstance(error, ImportError) or getattr(sys.modules["__main__"], "__spec__", None):
        return None
    script, is_relative = Path(home.own), "attempted relative import" in str(error)
    guess = script.parent.parent, f"{script.parent.name}.{script.stem}"
    folder, name = program.module_name(script) or guess
    is_own_package = isinstance(error, ModuleNotFoundError) and error.name == name.partition(".")[0]
    if not (is_relative or (is_own_package and program.module_name(script))):
        return None
    where = "" if folder == Path.cwd() else f" from {folder}"
    return encodable(f"{script.name} is part of a package. Run it as a module{where}: launch SPEC -m {name}")


def _is_from_peer(error: BaseException, text: str) -> bool:
    is_known = type(error).__name__ in _PEER_ERRORS or any(word in text for word in _PEER_WORDS)
    return type(error).__module__.startswith("tensorflow") and is_known


def _hide_our_frames(error: BaseException, depth: int = 10) -> None:
    if depth and (earlier := error.__cause__ or error.__context__):
        _hide_our_frames(earlier, depth - 1)
    kept = None
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for entry in reversed(entries):
        if not entry.tb_frame.f_code.co_filename.startswith(_OUR_FOLDERS):
            kept = types.TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
