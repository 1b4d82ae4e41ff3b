"""Metrics and step times as TensorBoard's event file.

The format is frozen, and we write two small messages of it. TensorBoard's own writer would load NumPy and
protobuf into the launcher at every start, and a compiled CRC32C package would replace only a dozen lines.
"""

import contextlib
import math
import os
import socket
import struct
import time
from collections.abc import Callable

from launcher.records.events import CallState, Steps
from launcher.run_folder import Appender, RunFolder
from launcher.text import short_name
from launcher.timing.steps import StepBook

_CASTAGNOLI = 0x82F63B78


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (_CASTAGNOLI * (value & 1))
    return value


_CRC_TABLE = list(map(_crc_of_byte, range(256)))


class Summaries:
    def __init__(self, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._file: Appender | None = None

    def add(self, batch: Steps, book: StepBook) -> None:
        """Writes a batch's metrics and step times. `book` must already have counted the batch."""
        suffix = "" if batch.task == book.lead else f" ({short_name(batch.task)})"
        records = [
            _scalar(name + suffix, value, step, batch.time - before_s)
            for name, points in batch.metrics.items()
            for (before_s, value), step in zip(points, batch.metric_steps.get(name, ()), strict=False)
        ]
        for calls in batch.calls:
            warm = [
                micros
                for micros, state in zip(calls.micros, calls.all_states, strict=False)
                if state != CallState.WARMING
            ]
            if warm:
                count, mean_ms = book.tallies[calls.name][batch.task].count, sum(warm) / len(warm) / 1000
                records.append(_scalar(f"step_ms/{calls.name}{suffix}", mean_ms, count, batch.time))
        if records:
            self._opened().write(b"".join(records))

    def _opened(self) -> Appender:
        if not self._file:
            with contextlib.suppress(OSError):  # The Appender reports it.
                self._folder.summaries.mkdir(0o700, exist_ok=True)
            name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
            self._file = Appender(lambda: self._folder.summaries / name, self._warn)
            self._file.write(_record(time.time(), _field(3, b"brain.Event:2")))
        return self._file


def _scalar(tag: str, value: float | None, step: int, when: float) -> bytes:
    """Event{step = 2, summary = 5}, Summary{value = 1}, Value{tag = 1, simple_value = 2}."""
    number = math.nan if value is None else value if abs(value) < 3.4e38 else math.copysign(math.inf, value)
    summary = _field(1, _field(1, tag.encode()) + struct.pack("<Bf", 2 << 3 | 5, number))
    return _record(when, bytes([2 << 3]) + _varint(max(0, step)) + _field(5, summary))


def _record(when: float, fields: bytes) -> bytes:
    event = struct.pack("<Bd", 1 << 3 | 1, when) + fields
    length = struct.pack("<Q", len(event))
    return length + _masked_crc(length) + event + _masked_crc(event)


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
