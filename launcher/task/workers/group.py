"""What workers can do together. All of it is TensorFlow's all-reduce."""

import enum
import pickle
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from launcher.task.workers.roles import Role

_GROUP_KEY = 0x4C41  # Strategies count theirs from 1.
_KEYS = 2**31 - 1
_LARGEST_MESSAGE = 1 << 24  # in words of 4 bytes; no tensor over 2 GiB can be sent
_Value = TypeVar("_Value")


class Purpose(enum.IntEnum):
    """When workers meet for different things, those with the least go on alone, and the others wait."""

    PREDICT = 1
    EVALUATE = 2
    TRAIN = 3
    LEAVE = 4


class Group:
    def __init__(self, role: Role, gradient_type: str) -> None:
        self.gradient_type = tf.as_dtype(gradient_type)
        self.rank, self.size, self.names = role.rank, len(role.names), role.names
        self.is_lead = not self.rank
        self.meetings = 0  # those that all came to, so it is the same on all
        self._device = f"/job:{role.job}/replica:0/task:{role.index}/device:CPU:0"

    def sum(self, tensor: Any, label: str) -> Any:
        """The sum over all workers. Sums that may be under way at once need different labels."""
        with tf.device(self._device):
            # TensorFlow ties an instance key to one size, and workers may not trace in the same order.
            size = tensor.shape.num_elements()
            size = tf.size(tensor, tf.int64) if size is None else size
            key = (zlib.crc32(f"{label} {tensor.dtype.name}".encode()) + size * 2654435761) % _KEYS
            return tf.raw_ops.CollectiveReduceV2(
                input=tensor,
                group_size=self.size,
                group_key=_GROUP_KEY,
                instance_key=key if isinstance(key, int) else tf.cast(key, tf.int32),
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                name="all_reduce",
            )

    def table(self, row: Sequence[int]) -> Any:
        """Each worker's row of numbers, by rank."""
        rows = np.zeros((self.size, len(row)), np.int64)
        rows[self.rank] = row
        return self.sum(tf.constant(rows.ravel()), "table").numpy().reshape(rows.shape)

    def collect(self, value: _Value) -> list[_Value]:
        """Each worker's value, by rank."""
        own = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        ends = np.cumsum(self.table([len(own)])[:, 0]).tolist()
        # Rounded up, because TensorFlow remembers each size of message for ever.
        unit = 1 << max(6, ends[-1].bit_length() - 6)
        words = np.zeros(-(-ends[-1] // unit) * unit // 4, np.int32)
        data = words.data.cast("B")
        data[ends[self.rank] - len(own) : ends[self.rank]] = own
        for start in range(0, len(words), _LARGEST_MESSAGE):
            part = words[start : start + _LARGEST_MESSAGE]
            part[:] = self.sum(tf.constant(part), "bytes").numpy()
        return [
            value if rank == self.rank else pickle.loads(data[start:end])
            for rank, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        ]

    def leads(self, value: _Value) -> _Value:
        """The lead's value."""
        found: Any = self.collect(value if self.is_lead else None)[0]
        return value if self.is_lead else found

    def meet(self, purpose: Purpose, topic: object = None) -> bool:
        """Wait for the others. False if they are about something else, so this worker must do it alone."""
        while True:
            rows = self.table([purpose, zlib.crc32(repr(topic).encode())])
            if (rows == rows[0]).all():
                self.meetings += 1
                return True
            if purpose == rows[:, 0].min():
                return False
