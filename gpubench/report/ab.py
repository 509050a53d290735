"""The page for `ab`."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import pandas as pd

from gpubench.devices import DeviceInfo
from gpubench.errors import MachineError
from gpubench.report.cautions import few, flag_notes, verdict_cell
from gpubench.report.figures import change, number
from gpubench.report.page import Cell, Page, Table
from gpubench.report.ruling import FAILING, Finding, ruling
from gpubench.report.wording import case_names, full_name, tally
from gpubench.results.table import Row

_CAPTION = "The change is in time. Its 99% interval is over pairs of fresh workers, which took turns."


def ab_page(
    suite: str,
    base: str,
    device: DeviceInfo,
    rows: Sequence[Row],
    doubts: Sequence[str],
    required: Collection[str],
    is_waived: bool,
) -> Page:
    """No case may have a verdict in `required`. If `is_waived`, the user has allowed that none was compared."""
    frame, findings, notes, flags = pd.DataFrame(rows), [], [], []
    table = Table("", ["case", ">base ms", ">ms", ">change", ">interval", "verdict"], [])
    named = zip(case_names(frame), rows, strict=True)
    for name, row in sorted(named, key=lambda pair: pair[1]["verdict"] not in FAILING):
        found, ratio, raised = row["verdict"], row["ratio"], [*row["base_flags"], *row["flags"]]
        interval = f"{row['low'] - 1:+.1%} to {row['high'] - 1:+.1%}" if ratio else ""
        detail = "; ".join([row["reason"] or f"{ratio - 1:+.1%} ({interval})", *dict.fromkeys(raised), *doubts])
        is_judged = found in ("same", "faster", "slower")
        findings.append(Finding(suite, full_name(row), name, found, detail, row["median_ms"], ratio, is_judged))
        times = number(row["base_ms"]), number(row["median_ms"])
        table.rows.append([name, *times, change(ratio), interval, verdict_cell(found, raised)])
        if row["reason"]:
            notes.append(Cell(f"{name}: {row['reason']}", "bad" if found in FAILING else "warn"))
        else:
            notes += [Cell(f"{name}: {note}", "warn") for note in row["notes"]]
        flags.append(raised)
    decided = ruling(findings, 0 if is_waived else MachineError.exit_code, required)
    verdicts = [row["verdict"] for row in rows]
    lacking = " ".join(f"--allow {one}" for one in dict.fromkeys(verdicts) if one in required and one != "unclear")
    blocks: list[Table | Cell] = [
        decided.headline,
        Cell(f"{'CPU' if device.kind == 'cpu' else 'GPU'}: {device.name}", "dim"),
        replace(table, caption=_CAPTION if frame["ratio"].notna().any() else ""),
        *(Cell(f"Not comparable: {doubt}.", "bad") for doubt in doubts),
        *few(notes),
        *flag_notes(flags),
    ]
    if lacking and not doubts:
        blocks.append(Cell(f"If that is intended, add {lacking}.", "dim"))
    title = f"{suite} against {base}: {tally(verdicts)}"
    return Page(title, frame, blocks, outcomes=decided.outcomes, exit_code=decided.exit_code)
