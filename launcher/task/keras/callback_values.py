"""One value of a callback as bytes, and putting those bytes back into the script's own object."""

import collections
import io
import json
import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.data_parallel.snapshots import decode_plain, encode_plain

_MOST_BYTES = 1 << 26
_ITEM_BYTES = 256  # An item of a Python collection takes as long to encode as so many bytes of an array.


def is_large(value: Any) -> bool:
    pending, left = [value], _MOST_BYTES
    while pending and left >= 0:
        if isinstance(each := pending.pop(), np.ndarray):
            left -= each.nbytes
        elif isinstance(each, tf.Tensor):
            left -= each.shape.num_elements() * each.dtype.size
        elif isinstance(each, list | tuple | set | dict | collections.deque):
            left -= len(each) * _ITEM_BYTES
            pending += () if left < 0 else each.values() if isinstance(each, dict) else each
    return left < 0


def state_of(value: Any) -> bytes | None:
    """The state of a variable, a random generator or a file that is being written. None for all else."""
    if isinstance(value, tf.Variable):
        return encode_plain(value.numpy())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return encode_plain(value.getstate())
    if isinstance(value, np.random.RandomState):
        return encode_plain(value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):  # As JSON, since its integers have 128 bits.
        return encode_plain(json.dumps(value.bit_generator.state, default=np.ndarray.tolist))
    if isinstance(value, io.IOBase):
        try:
            return encode_plain(_written(value))
        except (OSError, ValueError):
            return None
    return None


def set_state(own: Any, data: bytes) -> None:
    state = decode_plain(data)
    if isinstance(own, tf.Variable):
        own.assign(state)
    elif isinstance(own, random.Random):
        own.setstate(state)
    elif isinstance(own, np.random.RandomState):
        own.set_state(state)
    elif isinstance(own, np.random.Generator):
        own.bit_generator.state = json.loads(state)
    else:
        own.seek(0)
        own.truncate()
        getattr(own, "buffer", own).write(state)
        own.seek(0, os.SEEK_END)


def _written(file: Any) -> bytes:
    """A file's content, if the script emptied it on opening. One that it appends to may be others' too."""
    binary = getattr(file, "buffer", file)
    if not (isinstance(getattr(binary, "raw", binary), io.FileIO) and file.mode[0] in "wx"):
        raise ValueError
    if not (isinstance(file.name, str) and os.path.samestat(os.stat(file.name), os.fstat(file.fileno()))):
        raise ValueError
    file.flush()
    if not os.path.isfile(file.name) or os.path.getsize(file.name) > _MOST_BYTES:
        raise ValueError
    return Path(file.name).read_bytes()


def refill(own: Any, value: Any) -> bool:
    """Gives a collection or an array this content, since the script may hold it too. False if it cannot."""
    if isinstance(own, list | collections.deque) and type(own) is type(value):
        own.clear()
        own.extend(value)
    elif isinstance(own, set) and isinstance(value, set):
        own.clear()
        own.update(value)
    elif isinstance(own, dict) and isinstance(value, dict):
        for key in own.keys() - value.keys():
            del own[key]
        for key, each in value.items():
            inner = own.pop(key, None)  # Put back in the snapshot's order.
            # A filled list may have been replaced since, and the script may still need what it holds.
            is_refillable = isinstance(inner, dict) or (isinstance(inner, list) and not inner)
            own[key] = inner if is_refillable and refill(inner, each) else each
    elif isinstance(own, np.ndarray) and own.flags.writeable and own.shape == np.shape(value):
        own[...] = value
    else:
        return False
    return True
