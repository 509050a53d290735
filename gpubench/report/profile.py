"""Why each case takes the time that it does."""

import shlex
import sys
from collections.abc import Sequence
from typing import Any

from gpubench.backends import default_backends
from gpubench.report import charts
from gpubench.report.page import Cell, Page, Table, is_missing, number, percent
from gpubench.report.steps import in_step, steps
from gpubench.report.wording import SHORT_PASS, check_cell, device_text, preamble, remarks, tensor_core_notes
from gpubench.results import Run, cases_frame
from gpubench.units import figure_text, range_name, size_text

_USAGE = ("threads", "registers", "shared_bytes", "local_bytes", "occupancy")


def _ceilings(run: Run) -> Table:
    bandwidth = run.ceilings.get("copy")
    rows: list[list[Cell | str]] = [
        ["copy bandwidth", f"{figure_text(rate)} GB/s", ""]
        if name == "copy"
        else [f"{name} peak", f"{figure_text(rate)} GFLOP/s", number(bandwidth and rate / bandwidth)]
        for name, rate in run.ceilings.items()
    ]
    floors = ", ".join(f"{figure_text(1e3 * ms)} µs by {method}" for method, ms in run.launch_floor_ms.items())
    headers = ["ceiling", ">rate", ">compute-bound above FLOP/B"]
    return Table("measured ceilings", headers, rows, floors and f"An empty launch takes {floors}.")


def _cells(row: dict[Any, Any]) -> list[Cell | str]:
    figures: list[Cell | str] = [
        number(row["median_ms"], tone="strong"),
        percent(row["share"]),
        number(row["intensity"]),
    ]
    usage: list[Cell | str] = [""] * 4
    if not is_missing(row["registers"]):
        spills = Cell(f"{row['local_bytes']:.0f}", "warn" if row["local_bytes"] else "")
        usage = [f"{row['registers']:.0f}", size_text(row["shared_bytes"]), spills, percent(row["occupancy"])]
    limit = "" if is_missing(row["limit"]) else row["limit"]
    name = [row["layer"], SHORT_PASS.get(row["pass"], row["pass"])]
    return [*name, *figures, limit, percent(row["roofline"]), *usage, check_cell(row)]


def ncu_command(run: Run, row: dict[Any, Any], arguments: Sequence[str]) -> str:
    """Profiles one launch of the case's tuned kernel. `arguments` name the suite and its plugins."""
    name = range_name(f"{row['layer']} {row['pass']} {row['backend']}")
    selection = [
        part for key in ("layer", "pass", "dtype", "batch", "backend", "kernel") for part in (f"--{key}", str(row[key]))
    ]
    profiler = ["ncu", "--target-processes", "all", "--nvtx", "--nvtx-include", f"{name}/", "--set", "full", "-o", name]
    # The clocks stay as they were when the case was timed, and this Python finds gpubench whatever the PATH.
    profiler += ["--clock-control", "none"]
    target = [
        sys.executable,
        "-m",
        "gpubench",
        "verify",
        *arguments,
        "--device",
        run.device.label,
        *selection,
        "--tiles-from",
        str(run.path),
    ]
    return shlex.join([*profiler, *target])


def profile_page(run: Run, arguments: Sequence[str]) -> Page:
    frame = cases_frame(run)
    for name in _USAGE:
        frame[name] = [getattr(case.usage, name, None) for case in run.cases]
    for _, part in steps(frame):
        times = in_step(part)["step_ms"]
        frame.loc[times.index, "share"] = times / times.sum()
    headers = [
        "layer",
        "pass",
        ">ms",
        ">share",
        ">FLOP/B",
        "bound",
        ">roof",
        ">regs",
        ">shared",
        ">spill",
        ">occ",
        "check",
    ]
    page = Page(f"{run.suite.name} profiled on {device_text(run)}", frame, [*preamble(run), _ceilings(run)])
    page.blocks += [
        Table(title, headers, [_cells(row) for row in part.to_dict("records")]) for title, part in steps(frame)
    ]
    legend = "share is of the step; roof is the least time that the ceilings allow, over the time taken"
    on_gpu = run.device.kind == "cuda"
    page.blocks.append(Cell(legend + ("; spill is bytes of local memory; occ is occupancy." if on_gpu else "."), "dim"))
    if set(run.ceilings) - {"copy", "float32"}:
        page.blocks += tensor_core_notes(default_backends(run.device.kind))
    page.blocks += remarks(frame)
    page.charts = lambda: charts.roofline(run, list(steps(frame)))
    timed = frame[frame["status"] == "ok"]
    if len(timed):
        lost_ms = timed["median_ms"] - timed["roofline_ms"].fillna(0)
        worst = timed.loc[[lost_ms.idxmax()]].to_dict("records")[0]
        where = f"{worst['layer']} {worst['pass']} on {worst['backend']}"
        page.blocks.append(
            Cell(f"Most to gain: {where}, {figure_text(max(lost_ms.max(), 0))} ms above its roofline.", "strong")
        )
        if on_gpu and run.path:
            page.blocks += [
                Cell("To see inside it with Nsight Compute:"),
                Cell(f"  {ncu_command(run, worst, arguments)}"),
            ]
    return page
