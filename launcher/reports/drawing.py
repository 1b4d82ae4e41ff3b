"""Where the page draws each group of a placement: in columns, in the order of the forward pass."""

from collections import Counter
from typing import NamedTuple

from launcher.records.placement import HOME, Group, Layout

WIDTH, HEIGHT = 136, 40
_COLUMN, _ROW, _MARGIN = 216, 64, 30
_LEAST_BYTES = 1000  # Less is a learning rate or a shape, which goes to every group.
_COLOURS = 8


class Box(NamedTuple):
    x: int
    y: int
    group: Group
    colour: int | None


class Line(NamedTuple):
    path: str
    x: float
    y: float
    crossing_bytes: int


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    lines: list[Line]
    undrawn_bytes: int


def of(layout: Layout) -> Drawing:
    groups = layout.groups
    tasks = sorted({group.task for group in groups} - {HOME})
    drawn = [edge for edge in layout.edges if edge.bytes_per_step >= _LEAST_BYTES]
    columns = [0] * len(groups)
    for edge in sorted(drawn, key=lambda edge: edge.destination):
        columns[edge.destination] = max(columns[edge.destination], columns[edge.source] + 1)
    filled: Counter[int] = Counter()
    boxes = []
    for group, column in zip(groups, columns, strict=True):
        colour = tasks.index(group.task) % _COLOURS if group.task in tasks else None
        boxes.append(Box(2 + column * _COLUMN, _MARGIN + filled[column] * _ROW, group, colour))
        filled[column] += 1

    def crossing(source: int, destination: int, size: int) -> int:
        return size * (groups[source].task != groups[destination].task)

    sizes = [crossing(each.source, each.destination, each.bytes_per_step) for each in drawn]
    lines = [
        _line(boxes[each.source], boxes[each.destination], size)
        for each, size in zip(drawn, sizes, strict=True)
    ]
    total = sum(crossing(each.source, each.destination, each.bytes_per_step) for each in layout.edges)
    width, height = max(box.x for box in boxes) + WIDTH + 2, max(box.y for box in boxes) + HEIGHT + _MARGIN
    return Drawing(width, height, boxes, lines, total - sum(sizes))


def _line(first: Box, second: Box, size: int) -> Line:
    """The line between two boxes. One that passes other columns runs between their rows."""
    x1, y1, x2, y2 = first.x + WIDTH, first.y + HEIGHT // 2, second.x, second.y + HEIGHT // 2
    gap = _COLUMN - WIDTH
    if x2 - x1 <= gap:
        middle = (x1 + x2) / 2
        return Line(
            f"M{x1} {y1}C{middle} {y1} {middle} {y2} {x2} {y2}",
            middle,
            (y1 + 2 * y2) / 3 if y2 > y1 else (2 * y1 + y2) / 3,
            size,
        )
    lane, bend = max(y1, y2) + _ROW // 2, gap // 2
    path = f"M{x1} {y1}C{x1 + bend} {y1} {x1 + bend} {lane} {x1 + gap} {lane}H{x2 - gap}"
    return Line(f"{path}C{x2 - bend} {lane} {x2 - bend} {y2} {x2} {y2}", x1 + gap + WIDTH / 2, lane + 8, size)
