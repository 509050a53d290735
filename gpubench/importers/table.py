"""A CSV file as spreadsheets save it: any delimiter, either decimal mark, title rows and blank rows."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest

from gpubench.text import printable

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # lines
# With either mark, this could be a fraction or a number of thousands.
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_NUMBER = re.compile(r"[0-9]{0,18}([.,]?)[0-9]{1,30}(?:[eE][+-]?[0-9]{1,2})?")


def column_name(heading: str) -> str:
    """hipBLASLt numbers its header lines, as in [0]:transA."""
    return re.sub(r"[\W_]+", "_", re.sub(r"^\[\d+\]:", "", heading.strip().lower())).strip("_")


@dataclass(frozen=True)
class Sheet:
    headings: list[str]
    rows: list[tuple[int, list[str]]]  # each with its line
    decimal_marks: set[str]  # those that the file shows it uses
    commented_out: int = 0  # rows

    def real(self, cell: str) -> float:
        number = _NUMBER.fullmatch(cell)
        if not number:
            raise ValueError(f"expected a number, got {cell!r:.40}")
        if _AMBIGUOUS.fullmatch(cell) and self.decimal_marks != {number[1]}:
            raise ValueError(
                f"{cell} could be a fraction or thousands; use one decimal mark, and no thousands separator"
            )
        return float(cell.replace(",", "."))

    def whole(self, cell: str) -> int:
        if _AMBIGUOUS.fullmatch(cell):
            raise ValueError(f"{cell} could be a fraction or thousands; write whole numbers without separators")
        if not self.real(cell).is_integer():
            raise ValueError(f"expected a whole number, got {cell}")
        return int(self.real(cell))


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            cells = [" ".join(printable(cell).split()) for cell in record]  # so a no-break space is a space
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: not valid CSV: {error}") from None


def read_table(text: str, known: Callable[[list[str]], int]) -> Sheet:
    """The header is the first early line, split at whichever delimiter, in which `known` counts the most columns."""
    lines = text.split("\n")
    early = [(number, line) for number, line in enumerate(lines) if line.strip(f"{_DELIMITERS} ")][:_HEADER_WITHIN]
    guesses = [
        (known(cells), number, mark, cells)
        for number, line in early
        for mark in _DELIMITERS
        for _, cells in _records(line, mark)
    ]
    _, number, delimiter, headings = max(guesses, key=lambda guess: guess[0], default=(0, 0, ",", []))
    body = "\n" * (number + 1) + "\n".join(lines[number + 1 :])  # in which each line keeps its number
    records = [(line, cells) for line, cells in _records(body, delimiter) if cells != headings]
    records = [(line, cells) for line, cells in records if not cells[0].startswith("#") or _has_numbers(cells)]
    # "#1 stem" is a layer's name. A mark that stands apart, or before a bare number, comments its row out.
    rows = [(line, cells) for line, cells in records if not _is_commented_out(cells[0], headings[0])]
    return Sheet(headings, rows, _decimal_marks([cells for _, cells in rows], delimiter), len(records) - len(rows))


def _has_numbers(cells: list[str]) -> bool:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 2


def _is_commented_out(cell: str, heading: str) -> bool:
    is_a_label = column_name(heading) in ("", "name", "layer", "layer_name", "set", "id", "no", "index")
    return cell.startswith("# ") or (cell.startswith("#") and not is_a_label)


def _decimal_marks(rows: list[list[str]], delimiter: str) -> set[str]:
    numbers = (_NUMBER.fullmatch(cell) for cell in set(chain(*rows)) if not _AMBIGUOUS.fullmatch(cell))
    if marks := {found[1] for found in numbers if found and found[1]}:
        return marks
    # With nothing else to go by, 1.234 is a fraction between commas, or in a column that has no whole number.
    unsure = [column for column in zip_longest(*rows, fillvalue="") if any(map(_AMBIGUOUS.fullmatch, column))]
    return {"."} if delimiter == "," or not any(cell.isdigit() for cell in chain(*unsure)) else set()
