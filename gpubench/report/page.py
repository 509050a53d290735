"""What a command has to say, before any format. Every string in it is plain text, which each format escapes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pandas as pd

from gpubench.units import figure_text

Tone = Literal["", "good", "bad", "warn", "dim", "strong"]


class Cell(NamedTuple):
    text: str
    tone: Tone = ""
    value: float | None = None  # what it sorts by


@dataclass
class Table:
    title: str
    headers: list[str]  # one that starts with ">" is aligned right
    rows: list[list[Cell | str]]
    caption: str = ""

    @property
    def names(self) -> list[str]:
        return [header.removeprefix(">") for header in self.headers]

    @property
    def cells(self) -> list[list[Cell]]:
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        def is_used(index: int) -> bool:
            return any(cell if isinstance(cell := row[index], str) else cell.text for row in self.rows)

        kept = [index for index in range(len(self.headers)) if not self.rows or is_used(index)]
        return Table(
            self.title, [self.headers[i] for i in kept], [[row[i] for i in kept] for row in self.rows], self.caption
        )


class Chart(NamedTuple):
    title: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any]
    section: str = ""  # with none, it opens the page


class Outcome(NamedTuple):
    """A case as a CI system sees it."""

    group: str
    name: str
    state: Literal["passed", "failure", "skipped"]
    message: str
    median_ms: float | None = None
    spread_ms: float | None = None
    note: str = ""  # what a reader must know even of a case that passed


@dataclass
class Page:
    title: str
    frame: pd.DataFrame  # what CSV and JSON give
    blocks: list[Table | Cell] = field(default_factory=list)  # a Cell is a paragraph
    charts: Callable[[], list[Chart]] = list  # drawn only for HTML
    outcomes: list[Outcome] | None = None


def is_missing(value: Any) -> bool:
    return value is None or value is pd.NaT or value != value


def number(value: float | None, suffix: str = "", tone: Tone = "") -> Cell:
    return Cell("") if value is None or is_missing(value) else Cell(figure_text(value) + suffix, tone, value)


def percent(share: float | None, decimals: int = 0, tone: Tone = "") -> Cell:
    return Cell("") if share is None or is_missing(share) else Cell(f"{share:.{decimals}%}", tone, share)


def ratio(value: float | None, tone: Tone = "") -> Cell:
    return (
        Cell("") if value is None or is_missing(value) else Cell(f"{value:.{2 if value >= 0.1 else 4}f}x", tone, value)
    )
