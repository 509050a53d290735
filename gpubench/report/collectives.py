"""Collectives in nccl-tests' terms: a table of bandwidths, the curve that they make, and what it comes to."""

import pandas as pd

from gpubench.report import charts
from gpubench.report.cautions import check_cell, flags_of_all
from gpubench.report.figures import doubted, number, percent
from gpubench.report.page import Cell, Chart, Table
from gpubench.report.wording import time_text
from gpubench.results.frames import bandwidths
from gpubench.results.table import Row, rows_in
from gpubench.units import figure_text, listing, size_text

_NAMING = ["layer", "op", "dtype", ">ranks", ">size"]
_LEGEND = (
    "As in nccl-tests: size is the larger of a rank's input and output, algbw is that over the time, and busbw is the "
    "rate at which each rank must then have sent, to set beside a link's. A time is the slowest rank's."
)


def _collectives(frame: pd.DataFrame) -> pd.DataFrame:
    """Those that ran, with their bandwidths, by curve and then by size. A curve is a layer in a dtype on some ranks."""
    rows = frame[frame["is_collective"] & (frame["status"] != "skipped")]
    rows = rows.assign(family=rows["variant_of"].fillna(rows["layer"]), **bandwidths(rows))
    rows = rows.assign(curve=rows.groupby(["family", "dtype", "ranks"], sort=False).ngroup())
    return rows.sort_values(["curve", "message_bytes"], kind="stable")


def _naming(row: Row, rows: pd.DataFrame) -> list[Cell | str]:
    """Under the headers `_NAMING`."""
    layer = row["family"] + (f" x{row['repeat']}" if row["repeat"] > 1 else "")
    op = "" if row["op"] == row["family"] else row["op"]
    dtype = row["dtype"] if rows["dtype"].nunique() > 1 else ""
    return [layer, op, dtype, str(row["ranks"]), Cell(size_text(row["message_bytes"]), value=row["message_bytes"])]


def collectives_table(frame: pd.DataFrame) -> list[Table]:
    if (rows := _collectives(frame)).empty:
        return []
    said = flags_of_all(frame)

    def cells(row: Row) -> list[Cell | str]:
        times = number(row["median_ms"], tone="strong"), percent(row["spread"], 1, "dim")
        rates = number(row["algbw_gb_s"]), number(row["busbw_gb_s"], tone="strong")
        return [*_naming(row, rows), *times, *rates, check_cell(row, said)]

    library = "NCCL" if (rows["device_kind"] == "cuda").any() else "gloo, between processes"
    headers = [*_NAMING, ">ms", ">\u00b1", ">algbw GB/s", ">busbw GB/s", "check"]
    spare = ("\u00b1", "op", "algbw GB/s")
    return [Table(f"collectives on {library}", headers, list(map(cells, rows_in(rows))), _LEGEND, spare=spare)]


def largest_messages(sides: pd.DataFrame) -> pd.DataFrame:
    """The last point of each curve, where the links count the most."""
    rows = _collectives(sides)
    return rows[rows["message_bytes"] == rows.groupby("curve")["message_bytes"].transform("max")]


def bandwidth_by_side(sides: pd.DataFrame) -> list[Table]:
    """A row for each size and count of ranks, and a column for each side."""
    if (rows := _collectives(sides)).empty:
        return []
    names, lines = list(rows["side"].unique()), []
    for _, point in rows.groupby(["family", "work"], sort=False):
        each = {row["side"]: doubted(number(row["busbw_gb_s"]), row["disturbed"]) for row in rows_in(point)}
        lines.append([*_naming(rows_in(point)[0], rows), *(each.get(name, "") for name in names)])
    return [Table("bus bandwidth, in GB/s", [*_NAMING, *(f">{name}" for name in names)], lines, spare=("op",))]


def _curve_name(row: Row, rows: pd.DataFrame) -> str:
    dtype = f" in {row['dtype']}" if rows["dtype"].nunique() > 1 else ""
    ranks = f" on {row['ranks']} ranks" if rows["ranks"].nunique() > 1 else ""
    return f"{row['family']}{dtype}{ranks}"


def curves(frame: pd.DataFrame, side: str | None = None) -> list[Chart]:
    """Bus bandwidth and time against size, with lines of their own for each value of the column `side`."""
    rows = _collectives(frame).dropna(subset="honest_ms")
    if rows["message_bytes"].nunique() < 2:
        return []
    lines = {
        " ".join([*map(str, key[1:]), _curve_name(rows_in(part)[0], rows)]): part
        for key, part in rows.groupby(["curve", side] if side else ["curve"], sort=False)
    }
    return [
        charts.by_message("Bus bandwidth by size", lines, "busbw_gb_s", "GB/s"),
        charts.by_message("A collective's time by size", lines, "honest_ms", "ms"),
    ]


def collectives_conclusion(frame: pd.DataFrame) -> str:
    """For a run that has nothing else: each curve's best bandwidth, and the least time."""
    rows = _collectives(frame).dropna(subset="honest_ms")
    if not frame["is_collective"].all():
        return ""
    if rows.empty:
        return "No collective has a time."
    peaks = rows_in(rows.loc[rows.groupby("curve")["busbw_gb_s"].idxmax()])
    reached = [f"{figure_text(row['busbw_gb_s'])} GB/s in {_curve_name(row, rows)}" for row in peaks]
    (quickest,) = rows_in(rows.nsmallest(1, "honest_ms"))
    where = f" on {peaks[0]['ranks']} ranks" if rows["ranks"].nunique() == 1 else ""
    text = f"Bus bandwidth{where} {'reaches' if len(rows) > len(peaks) else 'is'} {listing(reached, 4)}. "
    text += "The quickest takes" if len(rows) > 1 else "It takes"
    text += f" {time_text(quickest['honest_ms'])} for {size_text(quickest['message_bytes'])}."
    return f"{text} Some of the times were shared or noisy." if rows["disturbed"].any() else text
