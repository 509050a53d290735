"""Why each case takes the time that it does."""

import shlex
import sys
from collections.abc import Sequence

import pandas as pd

from gpubench.analysis.causes import causes_of
from gpubench.devices.datasheets import datasheet
from gpubench.ops import OPS
from gpubench.report import charts
from gpubench.report.cautions import check_cell, flags_of_all, peak_warnings, preamble, remarks
from gpubench.report.figures import is_missing, number, percent
from gpubench.report.outcomes import case_weights, failures_text
from gpubench.report.page import Cell, Page, Table, rows_each
from gpubench.report.shapes import shape_legend, shape_text
from gpubench.report.steps import by_kernel
from gpubench.report.wording import case_names, device_text, short_pass, time_text
from gpubench.results import Run
from gpubench.results.frames import published, with_rates
from gpubench.results.table import Row, read_table, rows_in
from gpubench.units import figure_text, range_name, rate_text, size_text

_MOST_EXPLAINED = 5
_SPARE = ("FLOP/B", "shared", "shape", "regs", "spill", "occupancy", "limit")
_FOUND = ("share", "cause", "advice", "lost_ms")
_USAGE = ("threads", "registers", "shared_bytes", "local_bytes", "occupancy")


def _ceilings(run: Run) -> Table:
    bandwidth, sheet = run.ceilings.get("copy"), datasheet(run.device)
    rows: list[list[Cell | str]] = []
    for name, rate in run.ceilings.items():
        is_copy = name == "copy"
        peak = sheet and (sheet.memory_gb_s if is_copy else sheet.gflop_s(name))
        rates = ["" if not one else f"{figure_text(one)} GB/s" if is_copy else rate_text(one) for one in (rate, peak)]
        ridge = number(rate / bandwidth if bandwidth and not is_copy else None)
        rows.append(["copy bandwidth" if is_copy else f"{name} peak", *rates, percent(peak and rate / peak), ridge])
    floors = ", ".join(f"{figure_text(1e3 * ms)} µs by {method}" for method, ms in run.launch_floor_ms.items())
    headers = ["ceiling", ">measured", ">datasheet", ">share", ">compute-bound above FLOP/B"]
    return Table("ceilings", headers, rows, floors and f"An empty launch takes {floors}.")


def _cells(row: Row, said: set[str]) -> list[Cell | str]:
    figures = [number(row["median_ms"], tone="strong"), percent(row["share"]), number(row["intensity"])]
    usage: list[Cell | str] = [""] * 4
    if not is_missing(row["registers"]):
        spills = Cell(f"{row['local_bytes']:.0f}", "warn" if row["local_bytes"] else "")
        usage = [f"{row['registers']:.0f}", size_text(row["shared_bytes"]), spills, percent(row["occupancy"])]
    shares = ["" if is_missing(row["limit"]) else row["limit"], percent(row["roofline"]), percent(row["of_datasheet"])]
    name = [row["layer"], short_pass(row["pass"]), shape_text(row["op"], row["shape"])]
    return [*name, *figures, *shares, *usage, check_cell(row, said)]


def ncu_command(run: Run, row: Row, arguments: Sequence[str]) -> str:
    """Profiles one launch of the case's tuned kernel. `arguments` name the suite and its plugins."""
    name = range_name(f"{row['layer']} {row['pass']} {row['backend']}")
    named = row | {"layer": row["layer"] if is_missing(row["variant_of"]) else row["variant_of"]}
    has_batch = not (row["op"] in OPS and OPS[row["op"]].stands_alone)
    keys = ["layer", "pass", "dtype", *(["batch"] if has_batch else []), "backend", "kernel"]
    selection = [part for key in keys for part in (f"--{key}", str(named[key]))]
    profiler = ["ncu", "--target-processes", "all", "--nvtx", "--nvtx-include", f"{name}/", "--set", "full", "-o", name]
    # The clocks stay as they were when the case was timed, and this Python finds gpubench whatever the PATH.
    profiler += ["--clock-control", "none"]
    verify = [sys.executable, "-m", "gpubench", "verify", *arguments, "--device", run.device.label]
    return shlex.join([*profiler, *verify, *selection, "--tiles-from", str(run.path)])


def _frame(run: Run) -> pd.DataFrame:
    frame = with_rates(read_table(run)).query("not is_step").copy()
    for name in _USAGE:
        frame[name] = [getattr(case.usage, name, None) for case in run.cases]
    frame["share"] = float("nan")
    for _, part in by_kernel(frame):
        times = part.loc[part["in_step"], "step_ms"]
        frame.loc[times.index, "share"] = times / times.sum()
    causes = [causes_of(row) if row["median_ms"] > 0 else [] for row in rows_in(frame)]
    frame["cause"] = ["; ".join(f"{one.name} ({one.evidence})" for one in each) for each in causes]
    frame["advice"] = [each[0].advice if each else "" for each in causes]
    over_roofline_ms = (frame["median_ms"] - frame["roofline_ms"].fillna(0)).clip(lower=0)
    frame["lost_ms"] = over_roofline_ms * frame["repeat"].clip(lower=1)
    return frame


def _explanations(run: Run, timed: pd.DataFrame) -> list[Table]:
    table = Table("the costliest cases", ["case", ">ms", "likely cause", "try"], [])
    for row in rows_in(timed.nlargest(_MOST_EXPLAINED, "cost")):
        table.rows.append([row["name"], number(row["median_ms"], tone="strong"), row["cause"], row["advice"]])
    return [table, _ceilings(run)] if table.rows else []


def _legend(frame: pd.DataFrame, on_gpu: bool) -> Cell:
    text = "share is of the step. roof is the least time that the ceilings allow, over the time taken."
    text += " limit is the ceiling that sets it."
    if frame["of_datasheet"].notna().any():
        text += " of peak is the share of the datasheet's dense peak."
    if on_gpu:
        text += " regs, shared and spill are a thread's registers, a block's shared memory and bytes of local memory."
    return Cell(" ".join([text, *shape_legend(frame)]), "dim")


def profile_page(run: Run, arguments: Sequence[str]) -> Page:
    frame, on_gpu = _frame(run), run.device.kind == "cuda"
    timed = frame.assign(name=case_names(frame), cost=case_weights(frame))[frame["cause"] != ""]
    found, failures = "No case was timed.", failures_text(frame)
    if worst := next(iter(rows_in(timed.nlargest(1, "lost_ms"))), None):
        where, lost = f"{worst['layer']} {worst['pass']} on {worst['backend']}", time_text(worst["lost_ms"])
        found = f"Most to gain: {where}, {lost} above its roofline. Likely cause: {worst['cause']}."
    opening = Cell(f"{failures} {found}".strip(), "bad" if failures else "lead")
    blocks: list[Table | Cell] = [opening, *preamble(run), *_explanations(run, timed)]
    figures = [">ms", ">share", ">FLOP/B", "limit", ">roof", ">of peak", ">regs", ">shared", ">spill", ">occupancy"]
    headers, parts, said = ["layer", "pass", "shape", *figures, "check"], list(by_kernel(frame)), flags_of_all(frame)
    for title, part in parts:
        rows = [_cells(row, said) for row in rows_in(part)]
        blocks.append(Table(f"cases on {title}", headers, rows, "", case_weights(part), rows_each(len(parts)), _SPARE))
    blocks += [_legend(frame, on_gpu), *peak_warnings(frame), *remarks(frame)]
    if worst and on_gpu and run.path:
        command = ncu_command(run, worst, arguments)
        blocks += [Cell(f"To see inside {worst['name']} with Nsight Compute:"), Cell(f"  {command}")]
    title = f"{run.suite.name} profiled on {device_text(run)}"
    return Page(title, published(frame, *_USAGE, *_FOUND), blocks, lambda: charts.roofline(run, parts))
