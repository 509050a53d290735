"""Numbers as a table's cells. A missing one leaves its cell empty."""

from typing import Any

from gpubench.report.page import Cell, Tone
from gpubench.units import figure_text


def is_missing(value: Any) -> bool:
    return value is None or value != value


def number(value: float | None, suffix: str = "", tone: Tone = "") -> Cell:
    return Cell("") if value is None or is_missing(value) else Cell(figure_text(value) + suffix, tone, value)


def percent(share: float | None, decimals: int = 0, tone: Tone = "") -> Cell:
    return Cell("") if share is None or is_missing(share) else Cell(f"{share:.{decimals}%}", tone, share)


def ratio(value: float | None, tone: Tone = "") -> Cell:
    if value is None or is_missing(value):
        return Cell("")
    return Cell(f"{value:.2f}x" if value >= 0.1 else f"{value:.4f}x", tone, value)


def doubted(cell: Cell, is_so: object) -> Cell:
    """Marks a figure that rests on a disturbed time."""
    return cell._replace(text=f"{cell.text}?", tone="warn") if is_so and cell.text else cell


def change(ratio: float | None, tone: Tone = "") -> Cell:
    return Cell("") if ratio is None or is_missing(ratio) else Cell(f"{ratio - 1:+z.1%}", tone, ratio)
