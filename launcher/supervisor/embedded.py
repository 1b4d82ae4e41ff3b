"""A cluster inside a test or a notebook."""

import contextlib
import json
import os
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from launcher import spec as specs
from launcher.errors import LaunchError
from launcher.guard import host_program, support
from launcher.run_folder import RunFolder
from launcher.run_lock import Lock
from launcher.supervisor.orders import Outcome
from launcher.supervisor.request import Request
from launcher.supervisor.run import Run
from launcher.task import api
from launcher.task.joining.host_program import ports_opened_by
from launcher.task.orders import GRPC_OPTIONS, with_grpc_options
from launcher.task.workers import caller
from launcher.task.workers.store import StoreClient


class Cluster:
    """Servers that are up. `addresses` has the shape of a ClusterSpec, and `target` is for a Session."""

    def __init__(self, addresses: dict[str, list[str]]) -> None:
        self.addresses = addresses
        self.target = f"grpc://{next(iter(addresses.values()))[0]}"

    def devices(self, job: str | None = None) -> list[str]:
        """The device name of each task of `job`, or of the whole cluster."""
        return api.devices_of(self.addresses, job)

    def session(self, graph: Any = None, config: Any = None) -> Any:
        """A `tf.compat.v1.Session` on the cluster, whose variables no other session sees."""
        return api.session_at(self.target, graph, config)


@contextlib.contextmanager
def cluster(
    spec: int | Mapping[str, Any] | str | os.PathLike[str], out: str | os.PathLike[str] | None = None
) -> Iterator[Cluster]:
    """Run every task of a spec as a server for the length of a `with` block.

    With `data_parallel`, this program is the first worker, and the training in the block is shared.
    `spec` is a number of tasks for the job `local`, a spec's keys, or the path of a spec. Logs are
    kept only if `out` names a run folder. Raises LaunchError if the cluster cannot start, and on
    leaving the block if a task was lost.
    """
    if isinstance(spec, int):
        spec = {"cluster": {"local": spec}}
    parsed = specs.parse(json.dumps(spec).encode()) if isinstance(spec, Mapping) else specs.load(Path(spec))
    os.environ[GRPC_OPTIONS] = with_grpc_options(os.environ)[GRPC_OPTIONS]
    ready: Future[Cluster | None] = Future()
    ended: Future[Outcome] = Future()

    def supervise() -> None:
        try:
            ended.set_result(run.supervise(lambda addresses: ready.set_result(Cluster(addresses))))
        except Exception as error:
            ended.set_exception(error)
        if not ready.done():
            ready.set_result(None)
        store.hang_up()

    def opening() -> contextlib.AbstractContextManager[int | None]:
        if parsed.expose:
            return contextlib.nullcontext()
        return (
            host_program.guarded(to_agent, run.signals.local_agent() or 0)
            if can_guard
            else host_program.locked()
        )

    can_guard, (to_agent, far_end) = not support.obstacle(), socket.socketpair()
    with tempfile.TemporaryDirectory(prefix="tf-launch-") as scratch, to_agent, far_end:
        folder = RunFolder.create(Path(out or scratch), "cluster")
        folder.follow()
        lock = Lock(folder)
        run = Run(Request(parsed, trace="off", quiet=True, host_program_fd=far_end.fileno()), folder)
        store = StoreClient(run.send_as_lead, lambda: not ended.done())
        run.on_key_value = store.take
        threading.Thread(target=supervise, daemon=True).start()
        try:
            if started := ready.result():
                leading: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
                if parsed.data_parallel:
                    leading = caller.as_lead(started.addresses, parsed, store, run.send_as_lead, opening)
                with api.using(started.addresses, started.target), ports_opened_by(opening), leading:
                    yield started
        finally:
            run.release()
            wait([ended])
            lock.release()
            if failure := ended.result().failure:
                parts = [
                    f"{failure.task or 'the cluster'}: {failure.reason}",
                    failure.details,
                    failure.diagnosis,
                ]
                raise LaunchError("\n".join(filter(None, parts)))
