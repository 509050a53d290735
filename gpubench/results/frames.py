"""Runs as pandas frames, with the figures that follow from what was measured."""

import math
import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gpubench.backends.registry import baseline_backend
from gpubench.devices.datasheets import datasheet
from gpubench.results.format import CaseResult, Run
from gpubench.results.store import Source, read_runs
from gpubench.results.weights import JOINT, backward_of, repeats_in_step
from gpubench.samples import is_wild, spread
from gpubench.suite.model import LeftOut

if TYPE_CHECKING:
    import pandas as pd

VENDOR = baseline_backend()
_FIGURES = [
    "median_ms", "spread", "gflop_s", "gb_s", "intensity", "roofline_ms", "roofline", "gain", "vendor_ms", "vs_vendor",
    "energy_j", "error", "bound", "step_ms", "batch_share", "tokens", "density", "loss", "perplexity",
    "edit_distance",
]  # fmt: skip
_COLUMNS = [
    "layer", "op", "pass", "dtype", "batch", "backend", "kernel", "status", "reason", "tile", "tile_source", *_FIGURES,
    "limit", "exact", "flops", "bytes", "is_product", "samples", "method", "flush", "flags", "notes", "shape",
    "repeat", "variant_of", "useful_flops", "inexact", "constant", "sweep", "of_datasheet", "tile_fill",
]  # fmt: skip


def least_times(case: CaseResult, ceilings: dict[str, float]) -> dict[str, float]:
    """The milliseconds that each of the case's two ceilings allows, by the ceiling's name, if both are known."""
    flops = case.flops if case.useful_flops is None else case.useful_flops
    amounts = {case.dtype if case.is_product else "float32": flops, "copy": case.bytes}
    return {name: amounts[name] / ceilings[name] / 1e6 for name in amounts} if all(map(ceilings.get, amounts)) else {}


def roofline(case: CaseResult, ceilings: dict[str, float]) -> tuple[float | None, str | None]:
    """The least time that the device's ceilings allow, and which of them sets it."""
    limits = [(ms, "memory" if name == "copy" else "compute") for name, ms in least_times(case, ceilings).items()]
    return max(limits) if limits else (None, None)


def _vendor_times(run: Run) -> list[float | None]:
    """The vendor's time for each case's work. A joint backward pass is shared out as the case's own two are."""

    def is_vendor(case: CaseResult) -> bool:
        return case.backend == VENDOR and case.kernel == "builtin"

    timed = [case for case in run.cases if case.status == "ok" and case.median_ms]
    vendor = {case.work: case for case in timed if is_vendor(case)}
    times = {(backward_of(case), case.pass_): case.median_ms for case in timed}

    def time(case: CaseResult) -> float | None:
        theirs = vendor.get(case.work) if vendor and not is_vendor(case) else None
        if theirs is None or JOINT not in theirs.flags:
            return theirs.median_ms if theirs else None
        whole = times.get((backward_of(theirs), "coefficient"))
        first, second = (times.get((backward_of(case), name)) for name in ("coefficient", "gradient"))
        return whole * (case.median_ms or 0) / (first + second) if whole and first and second else None

    return [time(case) for case in run.cases]


def _row(case: CaseResult, run: Run, vendor_ms: float | None, count: int) -> dict[str, Any]:
    ms = (case.median_ms if case.status == "ok" else None) or math.nan
    least_ms, limit = roofline(case, run.ceilings)
    peak = sheet.gflop_s(case.dtype) if case.is_product and (sheet := datasheet(run.device)) else None
    # An earlier version's file may lack the flag.
    noisy = ["noisy"] * ("noisy" not in case.flags and is_wild(case.samples_ms, run.device.kind))
    return (
        case.model_dump(by_alias=True, include=set(_COLUMNS) | {"pass_"})
        | (
            case.check.model_dump(include={"error", "bound", "exact", "inexact"}) | case.check.metrics
            if case.check
            else {}
        )
        | (case.timing.model_dump(include={"method", "flush"}) if case.timing else {})
        | {
            "flags": [*case.flags, *noisy],
            "of_datasheet": peak and (case.useful_flops or case.flops) / ms / 1e6 / peak,
            "step_ms": count * ms,
            "spread": spread(case.samples_ms),
            "samples": len(case.samples_ms),
            "gflop_s": case.flops / ms / 1e6,
            "gb_s": case.bytes / ms / 1e6,
            "intensity": case.flops / case.bytes if case.bytes else None,
            "limit": limit,
            "roofline_ms": least_ms,
            "roofline": least_ms and least_ms / ms,
            "gain": case.baseline and case.baseline.gain,
            "vendor_ms": vendor_ms,
            "vs_vendor": vendor_ms and vendor_ms / ms,
        }
    )


def left_out_columns(left_out: LeftOut | None) -> dict[str, Any]:
    shares = (left_out.flops_share, left_out.bytes_share) if left_out else (0.0, 0.0)
    return {"left_out": str(left_out or ""), "left_out_flops": shares[0], "left_out_bytes": shares[1]}


def cases_frame(run: Run) -> "pd.DataFrame":
    """A row a case. `vs_vendor` is the vendor's time over the case's, so more than 1 is faster."""
    import pandas as pd

    rows = [
        _row(case, run, ms, count)
        for case, ms, count in zip(run.cases, _vendor_times(run), repeats_in_step(run.cases), strict=True)
    ]
    frame = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys([*_FIGURES, "of_datasheet", "tile_fill"], float))
    where = {
        "suite": run.suite.name,
        "device": run.device.name,
        "device_kind": run.device.kind,
        "machine": run.machine.name,
    }
    return frame.assign(
        **where, run=run.id, started=run.started, complete=run.complete, commit=run.software.get("commit")
    ).assign(**left_out_columns(run.suite.left_out))


def trials_frame(run: Run) -> "pd.DataFrame":
    import pandas as pd

    naming = ["layer", "pass", "dtype", "batch", "backend", "kernel"]
    rows = [
        case.model_dump(by_alias=True, include={*naming, "pass_"})
        | trial.model_dump(exclude={"batch"})
        | {"trial_batch": trial.batch or case.batch, "chosen": trial.tile == case.tile, "trial_share": trial.share or 1}
        for case in run.cases
        for trial in case.trials
    ]
    return pd.DataFrame(
        rows,
        columns=[*naming, "tile", "status", "reason", "median_ms", "trial_batch", "cached", "chosen", "trial_share"],
    )


def load_results(*sources: Source | Iterable[Source]) -> "pd.DataFrame":
    """Every case of the given result files, folders of them and runs, a row each."""
    import pandas as pd

    flat = [one for source in sources for one in ([source] if isinstance(source, str | os.PathLike | Run) else source)]
    runs = read_runs(flat or ["results"], warnings.warn)
    return pd.concat([cases_frame(run).assign(file=run.path) for run in runs], ignore_index=True)
