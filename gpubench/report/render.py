"""Writes a page in the format that was asked for."""

import json
import re
import sys
from io import StringIO
from pathlib import Path
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from gpubench.errors import InputError
from gpubench.files import write_atomically
from gpubench.report.ci import as_github_benchmark, as_junit
from gpubench.report.figures import is_missing
from gpubench.report.page import Page, Table
from gpubench.results.destination import REPORT_FORMATS, Content, require_room
from gpubench.results.seal import sealed
from gpubench.text import printable

_MOST_LAID_OUT = 500  # rows; rich takes about a millisecond for each
STYLES = {"": "", "good": "green", "bad": "bold red", "warn": "yellow", "dim": "dim", "strong": "bold", "lead": "bold"}


def render(page: Page, format_: str = "table", file: IO[str] | None = None) -> None:
    file = file or sys.stdout
    if format_ == "table":
        _print(page, Console(file=file, highlight=False))
    elif format_ == "html":
        from gpubench.report.html import as_html

        file.write(as_html(page))
    else:
        for_ci = {"junit": as_junit, "github-benchmark": as_github_benchmark}
        writers = {"csv": _csv, "json": _json, "markdown": _markdown} | for_ci
        file.write(writers[format_](page))


def is_stream(out: Path) -> bool:
    """A device or a pipe, which cannot be replaced."""
    return out.exists() and not out.is_file() and not out.is_dir()


def save(page: Page, out: Path, format_: str | None = None, force: bool = False) -> None:
    """Writes a sealed file, by default in the format of its ending."""
    text, format_ = StringIO(), format_ or REPORT_FORMATS.get(out.suffix.lower(), "table")
    render(page, format_, text)
    try:
        if is_stream(out):
            out.write_text(text.getvalue(), encoding="utf-8")
        else:
            require_room(out, Content.REPORT, force)
            write_atomically(out, sealed(text.getvalue().encode(errors="replace").decode(), format_).encode())
    except OSError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from None


def _print(page: Page, console: Console) -> None:
    console.print(Text(printable(page.title), "bold"))
    after_table, dropped = False, dict[str, None]()
    for block in page.blocks:
        if isinstance(block, Table) or after_table:
            console.print()
        after_table = isinstance(block, Table)
        if not isinstance(block, Table):
            # A command is left for the terminal to wrap, so that it can be copied whole.
            console.print(Text(printable(block.text), STYLES[block.tone]), soft_wrap=block.text.startswith("  "))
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
        is_figure, is_short = header.startswith(">"), needed <= (width // 2 if index == 0 else 9)
        justify: Any = "right" if is_figure else "left"
        grid.add_column(Text(name), justify=justify, no_wrap=is_figure or is_short, overflow="fold")
    for row in cells:
        grid.add_row(*(Text(printable(cell.text), STYLES[cell.tone]) for cell in row))
    return grid


def _columns(table: Table) -> str:
    """A long table, with no colour or folding."""
    texts = ([cell if isinstance(cell, str) else cell.text for cell in row] for row in table.rows)
    columns = []
    for header, column in zip(table.headers, zip(table.names, *texts, strict=True), strict=True):
        pad, width = str.rjust if header.startswith(">") else str.ljust, max(map(len, column))
        columns.append([pad(text, width) for text in column])
    return "".join(printable("  ".join(row).rstrip()) + "\n" for row in zip(*columns, strict=True))


def _plain(value: Any) -> Any:
    if is_missing(value):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else value


def _json(page: Page) -> str:
    rows = [{name: _plain(value) for name, value in row.items()} for row in page.frame.to_dict("records")]
    return "[\n" + ",\n".join(json.dumps(row) for row in rows) + "\n]\n"


def _csv(page: Page) -> str:
    def field(value: Any) -> Any:
        value = json.dumps(value) if isinstance(value, dict | list | tuple) else _plain(value)
        if not isinstance(value, str):
            return value
        # A spreadsheet would run such text as a formula, and would start a new row at a carriage return.
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text

    return page.frame.astype(object).map(field).to_csv(index=False, lineterminator="\n")


def _escaped(text: str) -> str:
    entities = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", entities)


def _markdown(page: Page) -> str:
    parts = [f"## {_escaped(page.title)}"]
    for block in page.blocks:
        if not isinstance(block, Table):
            parts.append(_escaped(block.text.strip()))
            continue
        block = (block if page.full else block.cut()).without_empty_columns()
        rule = ["---:" if header.startswith(">") else "---" for header in block.headers]
        body = [
            [f"**{_escaped(c.text)}**" if c.tone == "bad" and c.text else _escaped(c.text) for c in row]
            for row in block.cells
        ]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in [list(map(_escaped, block.names)), rule, *body])
        parts += filter(None, [block.title and f"### {_escaped(block.title)}", lines, _escaped(block.caption)])
    return "\n\n".join(parts) + "\n"
