"""Rich's tables and colours as a string, fit for one of our streams. Users' text stays text."""

import io
import os
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from launcher.text import printable

_PIPED_WIDTH = 110
Cell = str | Text


def render(parts: Iterable[RenderableType], stream: int, wrap: bool = True) -> str:
    is_terminal = os.isatty(stream)
    coloured = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    page = io.StringIO()
    console = Console(
        file=page,
        width=(os.get_terminal_size(stream).columns or 80) if is_terminal else _PIPED_WIDTH,
        height=25,
        color_system="standard" if coloured else None,
        force_terminal=coloured,
        force_jupyter=False,
    )
    for part in parts:
        console.print(part, soft_wrap=not wrap)
    return "".join(line.rstrip(" ") + "\n" for line in page.getvalue().splitlines())


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], text_columns: int = 1) -> Table:
    """A table whose columns after the first `text_columns` hold numbers. Empty columns are left out."""
    cells = [
        [plain(cell.replace("\n", " ")) if isinstance(cell, str) else cell for cell in row] for row in rows
    ]
    used = [
        index for index in range(len(headings)) if any(row[index].plain not in ("", "-") for row in cells)
    ]
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for index in used:
        is_text = index < text_columns
        grid.add_column(
            headings[index], justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold"
        )
    for row in cells:
        grid.add_row(*(row[index] for index in used))
    return grid
