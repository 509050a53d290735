"""What a suite will run, without running it."""

from typing import Any

from gpubench.measure.evaluation import host_bytes
from gpubench.report.figures import number
from gpubench.report.page import Cell, Page, Table
from gpubench.results.format import left_out_columns
from gpubench.suite import Entry, Suite, expand
from gpubench.units import counted, figure_text, size_text, tile_text


def _step_flops(entries: list[Entry]) -> int:
    return sum(entry.weight * entry.case.flops for entry in entries)


def suites_page(suites: list[Suite], models: list[str]) -> Page:
    records: list[dict[str, Any]] = [
        {"name": suite.name, "layers": len(suite.layers), "cases": len(entries), "flops": _step_flops(entries)}
        | {"description": suite.description}
        for suite, entries in zip(suites, map(expand, suites), strict=True)
    ]
    rows: list[list[Cell | str]] = [
        [r["name"], str(r["cases"]), number(r["flops"] / 1e9), r["description"]] for r in records
    ]
    table = Table("", ["name", ">cases", ">GFLOP", "description"], rows, "Run one with: gpubench run NAME")
    return Page("bundled suites", records, [table, Cell(f"Models for gpubench llm: {', '.join(models)}.")])


def _record(entry: Entry) -> dict[str, Any]:
    case = entry.case
    naming = {"layer": entry.layer, "op": case.op.name, "pass": case.pass_, "dtype": case.dtype, "batch": case.op.batch}
    sizes = {"output": list(case.op.output_shape), "flops": case.flops, "bytes": case.bytes}
    place = {"tile": entry.tile or None, "repeat": entry.repeat, "variant_of": entry.variant_of}
    return naming | sizes | place | {"memory_bytes": case.memory_bytes}


def _cells(row: dict[str, Any], common: list[str]) -> list[Cell | str]:
    layer = row["layer"] + (f" x{row['repeat']}" if row["repeat"] > 1 else "")
    varied = ("" if name in common else str(row[name]) for name in ("dtype", "batch"))
    output, memory = "x".join(map(str, row["output"])), Cell(size_text(row["memory_bytes"]), value=row["memory_bytes"])
    tile = tile_text(row["tile"]) if row["tile"] else ""
    return [layer, row["op"], row["pass"], *varied, output, number(row["flops"] / 1e9), memory, tile]


def suite_page(suite: Suite, entries: list[Entry]) -> Page:
    left_out, lacking = suite.left_out, left_out_columns(suite.left_out)
    records = [_record(entry) | lacking for entry in entries]
    common = [name for name in ("dtype", "batch") if len({row[name] for row in records}) == 1]
    rows = [_cells(row, common) for row in records]
    headers = ["layer", "op", "pass", "dtype", ">batch", "output", ">GFLOP", ">memory", "tile"]
    title = ", ".join([suite.name, *(f"{name} {records[0][name]}" for name in common)])
    flops = sum(entry.weight * row["flops"] for entry, row in zip(entries, records, strict=True))
    sizes = [row["memory_bytes"] for row in records]
    largest = entries[sizes.index(max(sizes))].case
    summary = f"{counted(len(entries), 'case')} a backend, {figure_text(flops / 1e9)} GFLOP in all."
    summary += f" The largest holds {size_text(largest.memory_bytes)}, and checking it takes about"
    summary += f" {size_text(host_bytes(largest))} more on the host."
    summary += f" The model has {suite.parameters:,} parameters." if suite.is_model else ""
    notes = [Cell(str(left_out), "bad" if left_out.products else "warn")] if left_out else []
    return Page(title, records, [Cell(summary, "lead"), *notes, Table("", headers, rows, spare=("tile",))])
