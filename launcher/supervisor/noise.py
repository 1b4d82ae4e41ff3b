"""Telling the log lines of TensorFlow's C++ runtime from what a job says."""

import re

# Fatal lines (F) are not noise, and nor are Python's absl lines, which name a .py file.
_NOISE = re.compile(
    rb"^(?:[IWE]\d{4} [\d:.]+ +\d+ [\w./-]+\.(?:cc|h):\d+\] "
    rb"|\d{4}-\d\d-\d\d [\d:.]+: [IWE] [\w./-]+\.(?:cc|h):\d+\] "
    rb"|WARNING: All log messages before absl::InitializeLog)",
    re.MULTILINE,
)
_CONTINUATION = re.compile(
    rb"To enable the following instructions|=== Source Location Trace|[\w./-]+\.(?:cc|h):\d+\s*$"
    rb"|/job:\w+/\S+\s*$|\s+\[\[|Additional GRPC error|:UNKNOWN:|:\{\"created|\s*\[type\.googleapis|\s*$"
)
_PROTO_DUMP = b"goo.gle/debug"


class NoiseFilter:
    """For one stream. An unfinished line passes at once, since it may be a prompt."""

    def __init__(self) -> None:
        self._in_message = self._in_dump = self._mid_line = False

    def feed(self, data: bytes) -> bytes:
        if not (self._in_message or _NOISE.search(data)):
            self._mid_line = not data.endswith(b"\n")
            return data
        return b"".join(line for line in data.splitlines(keepends=True) if not self._is_noise(line))

    def _is_noise(self, line: bytes) -> bool:
        if _NOISE.match(line):
            self._in_message, self._in_dump = True, _PROTO_DUMP in line
        elif self._in_dump:
            self._in_message = self._in_dump = bool(re.match(rb"\s|\}|\w+(: | \{)", line))
            self._in_dump &= bool(line.strip())
        elif not self._mid_line:
            self._in_message &= bool(_CONTINUATION.match(line))
        self._mid_line = not line.endswith(b"\n")
        return self._in_message
