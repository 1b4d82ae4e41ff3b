"""Sizes that are known only when the step runs, as products of a number and of symbols."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from launcher.partition.graph import Shape

_ANY = "*"
_numbers = itertools.count()


@dataclass(frozen=True)
class Symbolic:
    factor: int
    symbols: tuple[str, ...]

    def __mul__(self, other: "Size") -> "Size":
        factor, symbols = _parts(other)
        return _size(self.factor * factor, (*self.symbols, *symbols))

    __rmul__ = __mul__


Size = int | Symbolic
Sizes = tuple[Size, ...]
ROWS = Symbolic(1, ("rows",))


def fresh() -> Symbolic:
    return Symbolic(1, (f"s{next(_numbers)}",))


def of_shape(shape: Shape) -> Sizes | None:
    return None if shape is None else tuple(fresh() if each is None else each for each in shape)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, or None unless it is a whole number whatever the symbols stand for."""
    (factor, symbols), (by, cancelled) = _parts(dividend), _parts(divisor)
    left = list(symbols)
    for symbol in cancelled:
        if symbol not in left:
            return None
        left.remove(symbol)
    return _size(factor // by, left) if by and not factor % by else None


def total(sizes: Iterable[Size]) -> Size:
    parts = [_parts(each) for each in sizes if each != 0]
    if len({symbols for _, symbols in parts}) > 1:
        return fresh()
    return _size(sum(factor for factor, _ in parts), parts[0][1] if parts else ())


def static(size: Size | None) -> int | None:
    return size if isinstance(size, int) else None


def pattern(size: Size, other: Size | None = None) -> Size:
    """What holds of `size`, and of `other`, in every iteration of a loop. `instance` turns it back."""
    factor, symbols = _parts(size)
    own = _size(factor, {each if each in ROWS.symbols else _ANY for each in symbols})
    if symbols.count(ROWS.symbols[0]) > 1 or (other is not None and own != pattern(other)):
        return Symbolic(1, (_ANY,))
    return own


def instance(size: Size) -> Size:
    factor, symbols = _parts(size)
    return _size(factor, (fresh().symbols[0] if each == _ANY else each for each in symbols))


def estimate(size: Size, rows: int, unknown: int) -> int:
    factor, symbols = _parts(size)
    return abs(factor) * math.prod(rows if each in ROWS.symbols else unknown for each in symbols)


def _parts(size: Size) -> tuple[int, tuple[str, ...]]:
    return (size.factor, size.symbols) if isinstance(size, Symbolic) else (int(size), ())


def _size(factor: int, symbols: Iterable[str]) -> Size:
    ordered = tuple(sorted(symbols))
    return Symbolic(factor, ordered) if ordered and factor else factor
