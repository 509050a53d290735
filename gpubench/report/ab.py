"""The page for `ab`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from gpubench.devices import DeviceInfo
from gpubench.report.page import Cell, CiCase, Page, Table, Tone, is_missing, number
from gpubench.report.wording import case_names, full_name
from gpubench.results import FAILED
from gpubench.units import listing

FAILING = ("slower", *FAILED)
_TONES: dict[str, Tone] = {"faster": "good", "same": "dim", **dict.fromkeys(FAILING, "bad")}


def _change(row: dict[str, Any]) -> tuple[str, str]:
    if is_missing(row["ratio"]):
        return "", ""
    return f"{row['ratio'] - 1:+.1%}", f"{row['low'] - 1:+.1%} to {min(row['high'], 100) - 1:+.1%}"


def ab_page(suite: str, base: str, device: DeviceInfo, records: Sequence[dict[str, Any]]) -> Page:
    frame, counts = pd.DataFrame(records), Counter(row["verdict"] for row in records)
    fails = any(counts[verdict] for verdict in FAILING)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    page = Page(f"{suite} against {base}: {summary}", frame)
    page.blocks.append(Cell(f"{'CPU' if device.kind == 'cpu' else 'GPU'}: {device.name}", "dim"))
    named = sorted(zip(case_names(frame), records, strict=True), key=lambda pair: pair[1]["verdict"] not in FAILING)
    rows: list[list[Cell | str]] = [
        [
            name,
            number(row["base_ms"]),
            number(row["median_ms"]),
            *_change(row),
            Cell(row["verdict"], _TONES.get(row["verdict"], "warn")),
        ]
        for name, row in named
    ]
    caption = "The change is in time. Its 99% interval is over pairs of fresh workers, which took turns."
    page.blocks.append(Table("", ["case", ">base ms", ">ms", ">change", ">interval", "verdict"], rows, caption))
    page.blocks += [Cell(f"{name}: {row['reason']}", "warn") for name, row in named if row["reason"]]
    failing = [f"{name} ({_change(row)[0] or row['verdict']})" for name, row in named if row["verdict"] in FAILING]
    verdict = (
        f"This FAILS: {listing(failing)}." if fails else "This passes. No case is measurably slower, and none is wrong."
    )
    page.blocks.insert(0, Cell(verdict, "bad" if fails else "lead"))
    page.outcomes = [
        CiCase(
            suite,
            full_name(row),
            "failure" if row["verdict"] in FAILING else "passed" if row["verdict"] in ("same", "faster") else "skipped",
            f"{row['verdict']}: {row['reason'] or '{} ({})'.format(*_change(row))}",
            row["median_ms"],
        )
        for row in records
    ]
    return page
