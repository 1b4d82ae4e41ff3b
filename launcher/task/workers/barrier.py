"""A barrier at which the copies of a script find out whether all are about to do the same thing."""

import contextlib
import enum
import functools
import zlib

import tensorflow as tf

from launcher.collectives.group import Group
from launcher.data_parallel.roles import Role
from launcher.internals.collectives import EagerContext
from launcher.task.workers.store import StoreClient


class Purpose(enum.IntEnum):
    """Why a worker is at the barrier. If purposes differ, the lowest value proceeds and the others wait."""

    PREDICT = 1
    EVALUATE = 2
    TRAIN = 3
    LEAVE = 4


class Barrier:
    def __init__(self, role: Role, store: StoreClient) -> None:
        self.role, self.store = role, store
        self.count = 0  # the barriers that all workers passed together, so it is the same on all

    @functools.cached_property
    def group(self) -> Group:
        role = self.role
        group = Group(role.names, role.machines, role.rank)
        group.join(self.store, 0, EagerContext.of_script(role.job, role.index) if group.spans_hosts else None)
        return group

    def wait(self, purpose: Purpose, topic: object = None) -> bool:
        """Waits for the other workers. Returns False if their purposes differ and this one proceeds alone."""
        while True:
            rows = self.group.all_gather_ints([purpose, zlib.crc32(repr(topic).encode())])
            if (rows == rows[0]).all():
                self.count += 1
                return True
            if purpose == rows[:, 0].min():
                return False

    def leave(self) -> None:
        with contextlib.suppress(tf.errors.OpError):  # A peer has failed, which is reported elsewhere.
            self.wait(Purpose.LEAVE)
