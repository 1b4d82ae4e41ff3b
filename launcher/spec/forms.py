"""Short forms that people type: durations, sizes, ranges of hosts, and a user's name before a host."""

import itertools
import re

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNIT_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
_AMOUNT = rf"([0-9]{{1,9}}(?:\.[0-9]+)?) ?({'|'.join(sorted(_UNIT_SECONDS, key=len, reverse=True))})s? ?"
DURATION = rf"^(?:{_AMOUNT})+$"
SIZE = r"^([0-9]{1,9}(?:\.[0-9]+)?) ?([kKmMgGtT])([iI]?)[bB]?$"
LEAST_BYTES = 1_000_000  # A smaller number was surely meant to have a unit.
USER = r"\w[\w.@\\-]*\$?"
RANGE = r"\[[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*\]"


def seconds(text: str) -> float | None:
    """Parses a duration such as `90s`, `5 min` or `1h30m`."""
    if not re.fullmatch(DURATION, text):
        return None
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_AMOUNT, text))


def size(text: str) -> float | None:
    """Parses a size such as `4GB`, `512M` or `2Gi`."""
    if not (found := re.fullmatch(SIZE, text)):
        return None
    return float(found[1]) * float(1024 if found[3] else 1000) ** ("kmgt".index(found[2].lower()) + 1)


def expand(text: str, most: int) -> list[str]:
    """`node[01-03,7]` as Slurm reads it. Raises ValueError, with the fix as its message."""
    choices: list[list[str]] = []
    count = 1
    for at, part in enumerate(re.split(f"({RANGE})", text)):
        spans = [each.partition("-") for each in part[1:-1].split(",")] if at % 2 else []
        ranges = [(range(int(first), int(last or first) + 1), len(first)) for first, _, last in spans]
        if not all(numbers for numbers, _ in ranges):
            raise ValueError("a range goes upwards, such as node[01-04]")
        count *= sum(len(numbers) for numbers, _ in ranges) or 1
        if count > most:
            raise ValueError(f"a cluster may have at most {most:,} tasks")
        choices.append([f"{each:0{width}}" for numbers, width in ranges for each in numbers] or [part])
    return ["".join(parts) for parts in itertools.product(*choices)]


def split_user(text: str) -> tuple[str | None, str]:
    """Splits `user@host`. Raises ValueError, with the fix as its message."""
    user, at, address = text.strip().rpartition("@")
    if at and not re.fullmatch(USER, user):
        raise ValueError("write user@host, with no password or space")
    return user or None, address
