"""Sets each plugin's kernel beside the others that ran the same case."""

import pandas as pd

from gpubench.analysis.comparison import evidence_of, unlike
from gpubench.analysis.verdict import verdict
from gpubench.report.figures import doubted, number, ratio
from gpubench.report.page import Cell, Table
from gpubench.report.wording import SHORT_PASS, status_tone
from gpubench.results.format import JOINT
from gpubench.results.roofline import VENDOR
from gpubench.results.steps import counted_in
from gpubench.results.table import Row, rows_in

# Kernels are timed one after another, so a smaller difference may be the device's drift.
_LEAST_DIFFERENCE = {"cuda": 0.02, "cpu": 0.05}


def side_by_side(cases: pd.DataFrame) -> list[Table]:
    ran = cases[(cases["status"] != "skipped") & cases["work"].isin(cases.loc[cases["kernel"] != "builtin", "work"])]
    groups = (rows for _, rows in ran.groupby(["layer", "work"], sort=False))
    rows = [row for one in groups if len(one) > 1 and (one["kernel"] != "builtin").any() for row in _rows(one)]
    headers = ["case", "kernel", ">ms", ">/builtin", ">/torch", "verdict"]
    return [Table("side by side", headers, rows, "A ratio over 1 means faster than that kernel.")] if rows else []


def _rows(cases: pd.DataFrame) -> list[list[Cell | str]]:
    timed, rows = rows_in(counted_in(cases).sort_values(["disturbed", "median_ms"])), list[list[Cell | str]]()
    built_in = [row for row in timed if row["kernel"] == "builtin" and not row[JOINT]]
    own = next((one for one in built_in if one["backend"] != VENDOR), None)
    vendor = next((one for one in built_in if one["backend"] == VENDOR), None)
    for case in rows_in(cases):
        name = " ".join([case["layer"], SHORT_PASS[case["pass"]], case["step"]]).strip()
        figures = number(case["median_ms"], tone="strong"), _speed(case, own), _speed(case, vendor)
        rival = own or vendor or next((other for other in timed if other["job"] != case["job"]), None)
        rows.append(["" if rows else name, case["implementation"], *figures, _verdict(case, rival)])
    return rows


def _speed(case: Row, rival: Row | None) -> Cell:
    if rival is None or case["kernel"] == "builtin":
        return Cell("")
    return doubted(ratio(rival["median_ms"] / case["honest_ms"]), case["disturbed"] or rival["disturbed"])


def _verdict(case: Row, rival: Row | None) -> Cell:
    if case["status"] != "ok":
        return Cell(case["status"], status_tone(case["status"]))
    if case["kernel"] == "builtin" or rival is None or unlike(rival, case) or not case["median_ms"] > 0:
        return Cell("")
    evidence = evidence_of(rival, case)
    found = verdict(evidence, _LEAST_DIFFERENCE.get(case["device_kind"], 0.05))
    against = rival["backend"] if rival["kernel"] == "builtin" else f"{rival['kernel']} ({1 / evidence.ratio:.2f}x)"
    if found == "unclear":
        return Cell("its work escaped the clock" if case["too_low"] else "too noisy to tell", "warn")
    if found == "same":
        return Cell(f"same as {against}")
    return Cell(f"{found} than {against}", "good" if found == "faster" else "warn")
