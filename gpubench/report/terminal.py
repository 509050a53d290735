"""A page as a terminal shows it."""

from typing import IO, Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from gpubench.report.page import Page, Table
from gpubench.text import printable

_MOST_LAID_OUT = 500  # rows; rich takes about a millisecond for each
_LONGEST_UNFOLDED = 9  # characters, of a column of words
_STYLES = {"": "", "good": "green", "bad": "bold red", "warn": "yellow", "dim": "dim", "strong": "bold", "lead": "bold"}


def print_page(page: Page, file: IO[str]) -> None:
    console = Console(file=file, highlight=False)
    console.print(Text(printable(page.title), "bold"))
    after_table, dropped = False, dict[str, None]()
    for block in page.blocks:
        if isinstance(block, Table) or after_table:
            console.print()
        after_table = isinstance(block, Table)
        if not isinstance(block, Table):
            # A command is left for the terminal to wrap, so that it can be copied whole.
            console.print(Text(printable(block.text), _STYLES[block.tone]), soft_wrap=block.text.startswith("  "))
            continue
        block = (block if page.full else block.cut()).without_empty_columns()
        whole, block = block, block if len(block.rows) > _MOST_LAID_OUT else _fitted(block, console.width)
        dropped |= dict.fromkeys(name for name in whole.names if name not in block.names)
        if block.title:
            console.print(Text(printable(block.title), "bold"))
        if len(block.rows) > _MOST_LAID_OUT:
            console.file.write(_columns(block))
        else:
            console.print(_grid(block, console.width))
        if block.caption:
            console.print(Text(printable(block.caption), "dim"))
    if dropped:
        console.print(Text(printable(f"A wider terminal, or --format html, also shows: {', '.join(dropped)}."), "dim"))


def _widths(table: Table) -> list[int]:
    cells = table.cells
    return [max(len(name), *(len(row[index].text) for row in cells), 0) for index, name in enumerate(table.names)]


def _fitted(table: Table, width: int) -> Table:
    """Without as many of its spare columns as it takes to fit."""
    for name in table.spare:
        if name in table.names and sum(_widths(table)) + len(table.names) - 1 > width:
            table = table.with_columns([index for index, other in enumerate(table.names) if other != name])
    return table


def _grid(table: Table, width: int) -> RichTable:
    cells, widths = table.cells, _widths(table)
    is_roomy = sum(widths) + 2 * (len(widths) - 1) <= width
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, int(is_roomy), 0, 0))
    for index, (header, name, needed) in enumerate(zip(table.headers, table.names, widths, strict=True)):
        # Where space runs out, reasons fold. Figures stay whole, and so do names that take under half of the line.
        is_figure, is_short = header.startswith(">"), needed <= (width // 2 if index == 0 else _LONGEST_UNFOLDED)
        justify: Any = "right" if is_figure else "left"
        grid.add_column(Text(name), justify=justify, no_wrap=is_figure or is_short, overflow="fold")
    for row in cells:
        grid.add_row(*(Text(printable(cell.text), _STYLES[cell.tone]) for cell in row))
    return grid


def _columns(table: Table) -> str:
    """A long table, with no colour or folding."""
    texts = ([cell if isinstance(cell, str) else cell.text for cell in row] for row in table.rows)
    columns = []
    for header, column in zip(table.headers, zip(table.names, *texts, strict=True), strict=True):
        pad, width = str.rjust if header.startswith(">") else str.ljust, max(map(len, column))
        columns.append([pad(text, width) for text in column])
    return "".join(printable("  ".join(row).rstrip()) + "\n" for row in zip(*columns, strict=True))
