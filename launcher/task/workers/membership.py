"""Whether other copies of the script train together with this one, and what they share if so."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launcher.data_parallel.roles import Role
from launcher.internals.hooks import Function, around
from launcher.records.protocol import Spawn
from launcher.task.channel import Channel
from launcher.task.joining.waiting import waiting_for
from launcher.task.workers import checkpoints
from launcher.task.workers.notices import Notices
from launcher.task.workers.seeds import SharedSeeds
from launcher.task.workers.store import StoreClient

if TYPE_CHECKING:
    from launcher.data_parallel.mirrored import Mirrored
    from launcher.task.workers.barrier import Barrier, Purpose
    from launcher.task.workers.files import SharedFiles

_LAST_BARRIER_S = 2


class Membership:
    def __init__(self, channel: Channel, spawn: Spawn) -> None:
        self.channel, self.spawn = channel, spawn
        config = json.loads(os.environ["TF_CONFIG"])
        task = config.get("task", {})
        self.role = Role(config["cluster"], task.get("type", ""), task.get("index", 0))
        self.has_other_scripts = self.role.has_peers and not spawn.is_script_once
        seed = spawn.shared_seed if self.role.has_peers else None
        self.is_data_parallel = seed is not None and self.has_other_scripts
        self.store, self.notices = StoreClient.on(channel), Notices(channel.send, len(self.role.names))
        self.barrier: Barrier | None = None
        self.files: SharedFiles | None = None
        self.keras_calls = 0  # under way
        self.strategy: Any = None  # the script's own
        self.obstacle: str | None = None  # why it cannot join the others
        self.is_making_strategy = False
        self.is_in_sync = True  # False after an error that the others may not have had
        self.seeds = None if seed is None else SharedSeeds(seed, spawn.is_script_once)
        self._leaving: threading.Thread | None = None

    @property
    def repeats_lead(self) -> bool:
        """Whether this task's Keras logs are the same as the lead's."""
        return bool(self.barrier and self.role.rank and self.notices.ways & {"shared", "strategy"})

    @functools.cached_property
    def mirrored(self) -> "Mirrored":
        from launcher.data_parallel.devices import Devices
        from launcher.data_parallel.mirrored import Mirrored

        assert self.barrier
        group = self.barrier.group
        devices = Devices(self.role, self.store, self.spawn.all_reduce, self.notices.warn)
        return Mirrored(
            group,
            self.notices,
            self.spawn.gradient_type,
            lambda: devices.attach_to_scripts(group, self.strategy),
        )

    def install(self) -> None:
        import tensorflow as tf

        checkpoints.install(self)

        @around(tf.distribute.MultiWorkerMirroredStrategy, "__init__")
        def create(original: Function, strategy: Any, *args: Any, **kwargs: Any) -> None:
            self.is_making_strategy = True
            try:
                original(strategy, *args, **kwargs)
            finally:
                self.is_making_strategy = False
            resolver = strategy.cluster_resolver
            role = Role(resolver.cluster_spec().as_dict(), resolver.task_type, resolver.task_id)
            if role.has_peers and tf.executing_eagerly():
                self.strategy = strategy
                self.joined(role)
                self.notices.training("strategy")
                if self.seeds:
                    self.seeds.withdraw()

    def joined(self, role: Role) -> None:
        from launcher.task.workers.barrier import Barrier
        from launcher.task.workers.files import SharedFiles

        self.role = role
        self.barrier = self.barrier or Barrier(role, self.store)
        self.files = self.files or SharedFiles(self.barrier)

    def join(self) -> bool:
        import tensorflow as tf

        if self.obstacle and not self.barrier:
            raise RuntimeError(
                f"cannot train on several workers: {self.obstacle}. Use a release that it supports"
            )
        tf.constant(0)  # The first op joins.
        return self.barrier is not None

    @contextlib.contextmanager
    def in_keras(self) -> Iterator[None]:
        self.keras_calls += 1
        try:
            yield
        finally:
            self.keras_calls -= 1

    def wait_at_barrier(self, purpose: "Purpose", topic: object) -> bool:
        assert self.barrier
        if self.barrier.count:
            return self.barrier.wait(purpose, topic)
        with waiting_for(self.channel, []):  # A worker that ends before its first op never joins.
            return self.barrier.wait(purpose, topic)

    def begin_leaving(self) -> bool:
        """Waits at the barrier in the background, so that the others learn that this script has ended.

        Returns whether they may still need this process for that.
        """
        barrier, self.barrier = self.barrier, None
        if not (barrier and self.is_in_sync and self.channel.connected):
            return False
        if barrier.count or not self.strategy:
            self._leaving = threading.Thread(target=barrier.leave, daemon=True)
            self._leaving.start()
        return self._leaving is not None

    def finish_leaving(self) -> None:
        if self._leaving and self._leaving.is_alive():
            self._leaving.join(_LAST_BARRIER_S)
