"""What a command has to say, before any format. Every string in it is plain text, which each format escapes."""

from collections.abc import Callable, Sized
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

Tone = Literal["", "good", "bad", "warn", "dim", "strong", "lead"]

# A page shows about this many cases unless it is asked for all, and each of its tables at least the second number.
MOST_ROWS, LEAST_ROWS = 40, 8
_SLACK = 1.5  # a table that is only a little longer is not worth cutting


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
    # How much each row matters. A table that has these and is far longer than `most` shows only its weightiest rows.
    weights: list[float] | None = None
    most: int = MOST_ROWS
    spare: tuple[str, ...] = ()  # the columns that a narrow terminal goes without, the first first

    @property
    def names(self) -> list[str]:
        return [header.removeprefix(">") for header in self.headers]

    @property
    def cells(self) -> list[list[Cell]]:
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        def is_used(index: int) -> bool:
            return any(cell if isinstance(cell := row[index], str) else cell.text for row in self.rows)

        return self.with_columns([index for index in range(len(self.headers)) if not self.rows or is_used(index)])

    def with_columns(self, kept: list[int]) -> "Table":
        rows = [[row[index] for index in kept] for row in self.rows]
        return replace(self, headers=[self.headers[index] for index in kept], rows=rows)

    @property
    def hidden(self) -> int:
        """The rows that cutting it would leave out."""
        return len(self.rows) - self.most if self.weights is not None and len(self.rows) > _SLACK * self.most else 0

    def by_weight(self) -> "Table":
        """With its weightiest rows first, if it is long enough to be cut."""
        weights = self.weights or []
        order = sorted(range(len(weights)), key=lambda index: -weights[index])
        return replace(self, rows=[self.rows[index] for index in order]) if self.hidden else self

    def cut(self) -> "Table":
        if not self.hidden:
            return self
        note = f"These are the {self.most} of {len(self.rows):,} rows that matter most; --full lists them all."
        rows = self.by_weight().rows[: self.most]
        return replace(self, rows=rows, caption=f"{note} {self.caption}".strip(), weights=None)


def first_rows_first(rows: Sized) -> list[float]:
    """The weights of a table that is in order already."""
    return [-float(index) for index in range(len(rows))]


def rows_each(tables: int, total: int = MOST_ROWS) -> int:
    return max(total // max(tables, 1), LEAST_ROWS)


class Chart(NamedTuple):
    title: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any]
    section: str = ""  # with none, it follows the page's first table
    height: int | None = None  # in pixels, for one that has a row of its own for each name


class CiCase(NamedTuple):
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
    frame: "pd.DataFrame | list[dict[str, Any]]"  # what CSV and JSON give; as rows, it spares a table pandas' import
    blocks: list[Table | Cell] = field(default_factory=list)  # a Cell is a paragraph; the first is the conclusion
    charts: Callable[[], list[Chart]] = list  # drawn only for HTML
    outcomes: list[CiCase] | None = None
    full: bool = False  # no table is cut
    exit_code: int = 0  # of a page that judges
