"""Whether a task's TensorFlow sees the GPUs that it was given, and if not, why."""

import contextlib
import ctypes
import importlib
import json
import os
import re
import select
import signal
import sys
import tempfile
import threading
import warnings
from typing import NamedTuple

from launcher.gpus import VISIBLE
from launcher.records.protocol import Process, Refused
from launcher.task.channel import Channel
from launcher.text import encodable, plural, shorten

_PATIENCE_S = 60
_CUDA_ERROR_NO_DEVICE = 100
# TensorFlow's log lines about a GPU that it leaves out. They do not name a missing library.
_TELLING = re.compile(r"\] ((?:Cannot dlopen some GPU libraries|Ignoring visible gpu device)[^\n]*)")


class Sight(NamedTuple):
    names: list[str]  # of the GPUs that TensorFlow sees
    log: str = ""


def look() -> Sight:
    """Lists the GPUs in a child. Once a process has listed them, it ignores a later CUDA_VISIBLE_DEVICES,
    and the processes that it forks cannot use CUDA, so asking would change what a script does.
    """
    importlib.import_module("tensorflow")
    if sys.platform != "linux":
        return Sight(_names())
    answer, answering = os.pipe()
    with tempfile.TemporaryFile() as log, open(answer, "rb", buffering=0) as pipe:
        with warnings.catch_warnings(action="ignore"):  # Python 3.12 objects to TensorFlow's idle thread.
            pid = os.fork()
        if not pid:
            try:
                os.dup2(log.fileno(), 2)
                os.write(answering, json.dumps(_names()).encode())
            finally:
                os._exit(0)
        os.close(answering)
        answered = select.poll()
        answered.register(pipe, select.POLLIN)
        said = pipe.read(1 << 16) if answered.poll(1000 * _PATIENCE_S) else b""
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # A script may ignore SIGCHLD.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        log.seek(0)
        return Sight(json.loads(said or "[]"), log.read().decode(errors="replace"))


def problem(process: Process, sight: Sight | None = None) -> str | None:
    if not process.gpus:
        return None
    if len((sight := sight or look()).names) >= process.gpus:
        return None
    # The child is also blind if the script had begun to use CUDA, as through PyTorch.
    if (count := len(_names())) >= process.gpus:
        return None
    given = f"it was given {plural(process.gpus, 'GPU')}, and its TensorFlow sees {count or 'none'}"
    return encodable(f"{given}: {cause(process, sight.log)}. To run on the CPU, take `gpus` out of the spec.")


def require(process: Process, channel: Channel) -> None:
    """Refuses to start, and never returns, if the task lacks the GPUs that it was given."""
    if reason := problem(process):
        channel.send(Refused(reason))
        threading.Event().wait()  # An exit would pass for a loss, and be restarted.


def cause(process: Process, log: str) -> str:
    """Why TensorFlow sees too few GPUs, and the cure. It initialises CUDA in this process."""
    import tensorflow as tf

    install = f"{sys.executable} -m pip install 'tensorflow[and-cuda]=={tf.__version__}'"
    visible, given = os.environ.get(VISIBLE), process.own_env.get(VISIBLE)
    if given is not None and visible != given:
        return f"the script has changed {VISIBLE} from {given!r} to {visible!r}. Leave that variable alone"
    if not tf.test.is_built_with_cuda():
        return f"this TensorFlow was built without CUDA. Uninstall it, and run: {install}"
    if trouble := _driver_trouble(max(1, process.gpus), visible):
        return trouble
    telling = _TELLING.search(log)
    if telling and "Ignoring" in telling[1]:
        return f"it says: {shorten(telling[1], 400).rstrip('.')}"
    how_sure = "cannot load" if telling else "most likely cannot load"
    return f"the driver works, but TensorFlow {how_sure} the CUDA libraries. Install them: {install}"


def _names() -> list[str]:
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return [each.get("device_name", "GPU") for each in details]


def _driver_trouble(wanted: int, visible: str | None) -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (
            "there is no NVIDIA driver here (libcuda.so.1 does not load). Install one. A container needs "
            "NVIDIA's runtime, as `docker run --gpus all` gives it"
        )
    count, name = ctypes.c_int(), ctypes.c_char_p()
    code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if code not in (0, _CUDA_ERROR_NO_DEVICE):
        driver.cuGetErrorName(code, ctypes.byref(name))
        return (
            f"the NVIDIA driver does not start ({(name.value or b'error %d' % code).decode()}). See whether "
            "`nvidia-smi` works there; a driver that was upgraded needs a reboot"
        )
    if count.value < wanted:
        allowed = "" if visible is None else f" with {VISIBLE}={visible}"
        return (
            f"the driver shows {plural(count.value, 'GPU')}{allowed}. Compare that with `nvidia-smi -L` there"
        )
    return None
