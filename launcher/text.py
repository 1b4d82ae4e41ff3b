"""Numbers and users' text, made fit for people to read."""

import difflib
import re
import signal
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|True|False|\.\.\.)"
_VALUE = rf"(?>{_NUMBER}[\s,\[\]]+)"
_MANY_NUMBERS = re.compile(rf"(\[\s*{_VALUE}{{4}})({_VALUE}{{20,}})")


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def shorten(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def last_line(text: str) -> str:
    return "".join(text.strip().splitlines()[-1:])


def without_dumps(text: str) -> str:
    """Keep the first few values of each large array."""

    def first_few(match: re.Match[str]) -> str:
        ending = re.search(r"[\s,\]]*\Z", match[2][-100:])
        return f"{match[1]}…{ending[0] if ending else ''}"

    return _MANY_NUMBERS.sub(first_few, text)


def duration(ms: float) -> str:
    if ms >= 120_000:
        return f"{ms / 60_000:.1f} min"
    if ms >= 999.5:
        return f"{ms / 1000:.3g} s"
    return f"{ms:.3g} ms" if ms >= 0.9995 else f"{ms * 1000:.0f} µs"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} GB"


def number(value: float | None) -> str:
    return "not a number" if value is None else f"{value:.4g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def suggestion(word: str, choices: Iterable[str]) -> str:
    options = list(choices)
    near = difflib.get_close_matches(word.lower(), options, n=1)
    return f"did you mean '{near[0]}'?" if near else f"use one of: {listing(options, 20)}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def task_name(job: str, index: int) -> str:
    return f"/job:{job}/task:{index}"


def short_name(task: str) -> str:
    """`/job:ps/task:0` as `ps:0`."""
    return task.removeprefix("/job:").replace("/task:", ":")


def columns(rows: Sequence[Sequence[str]]) -> str:
    """A plain table, for where loading rich would take longer than the command."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def encodable(text: str) -> str:
    """Spell out the bytes of a file name or an argument that were not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def headline(message: str) -> str:
    """The line of an exception's message that says what went wrong. TensorFlow first says where."""
    lines = [line for line in message.splitlines() if line.strip()] or [""]
    if lines[0] == "in user code:":
        causes = [line.strip() for line in lines if re.match(r"    \w+(Error|Exception): ", line)]
    elif lines[0] == "Graph execution error:":
        causes = [line for line in lines if not re.match(r"\s|Node: |Detected at |<|.*:$", line)]
    else:
        causes = []
    return (causes or lines)[0]
