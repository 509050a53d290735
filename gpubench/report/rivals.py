"""Sets each plugin's kernel beside the others that ran the same case."""

import math
from collections import defaultdict

from gpubench.report.page import Cell, Table, number, ratio
from gpubench.report.wording import SHORT_PASS, implementation, status_tone
from gpubench.results import CaseResult, Run
from gpubench.results.frames import VENDOR
from gpubench.results.weights import JOINT
from gpubench.samples import median_uncertainty

# Kernels are timed one after another, so a smaller difference may be the device's drift.
_LEAST_DIFFERENCE = {"cuda": 0.02, "cpu": 0.05}


def side_by_side(run: Run) -> list[Table]:
    by_case: dict[tuple[str, str], list[CaseResult]] = defaultdict(list)
    for case in run.cases:
        if case.status != "skipped":
            by_case[case.layer, case.work].append(case)
    contested = [cases for cases in by_case.values() if len(cases) > 1 and any(c.kernel != "builtin" for c in cases)]
    swept = len({(cases[0].layer, cases[0].pass_) for cases in contested}) < len(contested)
    least = _LEAST_DIFFERENCE.get(run.device.kind, 0.05)
    rows = [row for cases in contested for row in _rows(cases, swept, least)]
    headers = ["case", "kernel", ">ms", ">/builtin", ">/torch", "verdict"]
    return [Table("side by side", headers, rows, "A ratio over 1 means faster than that kernel.")] if rows else []


def _rows(cases: list[CaseResult], swept: bool, least: float) -> list[list[Cell | str]]:
    timed = sorted((case for case in cases if case.median_ms), key=lambda case: case.median_ms or 0)
    built_in = [case for case in timed if case.kernel == "builtin" and JOINT not in case.flags]
    own, vendor = (next((c for c in built_in if (c.backend == VENDOR) == is_it), None) for is_it in (False, True))
    first = cases[0]
    name = f"{first.layer} {SHORT_PASS[first.pass_]}" + (f" {first.dtype} b{first.batch}" if swept else "")

    def row(case: CaseResult) -> list[Cell | str]:
        speeds = [_speed(case, other) if case.kernel != "builtin" else None for other in (own, vendor)]
        rival = own or vendor or next((other for other in timed if other is not case), None)
        return [
            name if case is first else "",
            implementation(case.backend, case.kernel),
            number(case.median_ms, tone="strong"),
            *map(ratio, speeds),
            _verdict(case, rival, least),
        ]

    return [row(case) for case in cases]


def _speed(case: CaseResult, other: CaseResult | None) -> float | None:
    return other.median_ms / case.median_ms if other and other.median_ms and case.median_ms else None


def _verdict(case: CaseResult, rival: CaseResult | None, least: float) -> Cell:
    if case.status != "ok":
        return Cell(case.status, status_tone(case.status))
    if case.kernel == "builtin" or rival is None or (speed := _speed(case, rival)) is None:
        return Cell("")
    doubt, against = math.hypot(*(median_uncertainty(one.samples_ms) for one in (case, rival))), rival.backend
    against = against if rival.kernel == "builtin" else f"{rival.kernel} ({speed:.2f}x)"
    if abs(math.log(speed)) <= least:
        return Cell(f"same as {against}")
    if abs(math.log(speed)) <= doubt:
        return Cell("too noisy to tell", "warn")
    return Cell(f"faster than {against}", "good") if speed > 1 else Cell(f"slower than {against}", "warn")
