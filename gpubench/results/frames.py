"""The table as users get it: with the rates that follow from what was measured, and under its documented columns."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import pandas as pd

from gpubench.devices.datasheets import datasheet
from gpubench.errors import InputError
from gpubench.results.format import BEST, JOINT, Run, left_out_columns
from gpubench.results.roofline import VENDOR, arithmetic_dtype, roofline
from gpubench.results.steps import collectives_ms
from gpubench.results.store import Source
from gpubench.results.table import Row, read_table, rows_in

COLUMNS = [
    "layer", "op", "pass", "dtype", "batch", "backend", "kernel", "status", "reason", "tile", "tile_source",
    "median_ms", "spread", "gflop_s", "gb_s", "intensity", "roofline_ms", "roofline", "gain", "vendor_ms", "vs_vendor",
    "energy_j", "error", "bound", "step_ms", "batch_share", "tokens", "density", "loss", "perplexity", "edit_distance",
    "limit", "exact", "flops", "bytes", "is_product", "samples", "method", "flush", "flags", "notes", "shape",
    "repeat", "variant_of", "useful_flops", "inexact", "constant", "sweep", "of_datasheet", "tile_fill", "suite",
    "device", "device_kind", "machine", "run", "started", "complete", "commit", "left_out", "left_out_flops",
    "left_out_bytes", "weight", "usable", "vendor_method", "vendor_usable", "measured_step_ms",
    "ranks", "message_bytes", "algbw_gb_s", "busbw_gb_s", "collectives_ms", "step_name",
]  # fmt: skip


def _against_vendor(rows: list[Row]) -> list[Row]:
    """The vendor's time for each row's work. A joint backward pass is shared out as the row's own two are."""

    def backward(row: Row, pass_: str) -> tuple[Any, ...]:
        return row["number"], row["layer"], row["step"], row["implementation"], pass_

    timed = [row for row in rows if row["honest_ms"] > 0]
    vendors = {(row["number"], row["work"]): row for row in timed if row["implementation"] == VENDOR}
    times = {backward(row, row["pass"]): row["median_ms"] for row in timed}

    def figures(row: Row) -> Row:
        theirs = vendors.get((row["number"], row["work"]))
        if theirs is None or row["implementation"] == VENDOR or row["too_low"]:
            return {"vendor_ms": math.nan, "vendor_method": None, "vendor_usable": None}
        ms = theirs["median_ms"]
        if theirs[JOINT]:
            both = sum(times.get(backward(row, name), math.nan) for name in ("coefficient", "gradient"))
            ms = times.get(backward(theirs, "coefficient"), math.nan) * row["median_ms"] / both
        return {"vendor_ms": ms, "vendor_method": theirs["method"], "vendor_usable": theirs["usable"]}

    return [figures(row) for row in rows]


def _against_ceilings(row: Any) -> Row:
    run, (least_ms, limit) = row.header, roofline(row, row.header.ceilings)
    peak = sheet.gflop_s(arithmetic_dtype(row)) if row.is_product and (sheet := datasheet(run.device)) else None
    of_datasheet = (row.useful_flops or row.flops) / row.median_ms / 1e6 / peak if peak else math.nan
    limits = {"roofline_ms": least_ms or math.nan, "limit": limit, "of_datasheet": of_datasheet}
    return limits | left_out_columns(run.suite.left_out)


def _measured_steps(rows: list[Row]) -> list[float]:
    """The time of the step that each row's backend measured, or else of the one with every case at its fastest."""
    steps = {(one["number"], one["step"], one["backend"]): one["honest_ms"] for one in rows if one["is_step"]}

    def step_ms(row: Row) -> float:
        own, best = ((row["number"], row["step"], name) for name in (row["implementation"], BEST))
        return float(steps.get(own, steps.get(best, math.nan)))

    return [step_ms(row) if row["in_step"] else math.nan for row in rows]


def bandwidths(table: pd.DataFrame) -> dict[str, pd.Series]:
    """A collective's algorithm and bus bandwidth, as nccl-tests defines them."""
    ms = table["honest_ms"].where(table["is_collective"])
    return {"algbw_gb_s": table["message_bytes"] / ms / 1e6, "busbw_gb_s": table["bus_bytes"] / ms / 1e6}


def _added_collectives(table: pd.DataFrame) -> pd.Series:
    """What they add to each row's step: 0 if it has none, and NaN if they are left out."""
    added = pd.Series(0.0, table.index)
    for (number, step), rows in table[table["is_collective"] & table["in_step"]].groupby(["number", "step"]):
        ms = collectives_ms(rows)
        added[(table["number"] == number) & (table["step"] == step)] = math.nan if ms is None else ms
    return added.where(table["in_step"])


def with_rates(table: pd.DataFrame) -> pd.DataFrame:
    """`vs_vendor` is the vendor's time over the row's, so more than 1 is faster."""
    rows, ms = rows_in(table), table["median_ms"]
    vendors = pd.DataFrame(_against_vendor(rows), table.index)
    ceilings = pd.DataFrame(map(_against_ceilings, table.itertuples()), table.index)
    added = _added_collectives(table)
    return pd.concat([table, vendors, ceilings], axis=1).assign(
        step_ms=table["count"] * ms,
        gflop_s=table["flops"] / ms / 1e6,
        gb_s=table["bytes"] / ms / 1e6,
        intensity=table["flops"] / table["bytes"].where(table["bytes"] > 0),
        roofline=ceilings["roofline_ms"] / ms,
        vs_vendor=vendors["vendor_ms"] / ms,
        measured_step_ms=_measured_steps(rows) + added.fillna(0),
        collectives_ms=added,
        **bandwidths(table),
    )


def published(rated: pd.DataFrame, *more: str) -> pd.DataFrame:
    """A row a case."""
    return rated.loc[~rated["is_step"], [*COLUMNS, *more]].reset_index(drop=True).infer_objects()


def trials_frame(run: Run) -> pd.DataFrame:
    rows = [
        {"layer": case.layer, "pass": case.pass_, "dtype": case.dtype, "batch": case.batch}
        | {"backend": case.backend, "kernel": case.kernel}
        | {name: value for name, value in msgspec.structs.asdict(trial).items() if name != "batch"}
        | {"trial_batch": trial.batch or case.batch, "chosen": trial.tile == case.tile, "trial_share": trial.share or 1}
        for case in run.cases
        for trial in case.trials
    ]
    naming = ["layer", "pass", "dtype", "batch", "backend", "kernel", "tile"]
    outcome = ["status", "reason", "median_ms", "trial_batch", "cached", "chosen", "trial_share"]
    return pd.DataFrame(rows, columns=naming + outcome)


def read_every(sources: Sequence[Source], skipped: Callable[[str], object]) -> pd.DataFrame:
    """The table of sources that must each have a case."""
    table = read_table(*sources, skipped=skipped)
    found = set(table["source"].unique()) if len(table) else set()
    if missing := [one for index, one in enumerate(sources) if index not in found]:
        raise InputError(f"{getattr(missing[0], 'path', missing[0])}: there is no result with a case in it")
    return table


def load_results(*sources: Source | Iterable[Source]) -> pd.DataFrame:
    """Every case of the given result files, folders of them and runs, a row each."""
    flat = [one for source in sources for one in ([source] if isinstance(source, str | os.PathLike | Run) else source)]
    table = read_every(flat or ["results"], warnings.warn)
    return published(with_rates(table.sort_values("source", kind="stable")), "file")
