import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from gpubench.cli import options as o
from gpubench.cli.groups import SelectionFlags, with_groups
from gpubench.errors import InputError

if TYPE_CHECKING:
    from gpubench.runner.duel import Duel


@with_groups
def ab(
    suite: o.Suite,
    *,
    base: Annotated[str, Option(metavar="REV", help="A commit, or another version of the plugin's file.")],
    device: o.Device = "auto",
    selection: SelectionFlags,
    threshold: o.Threshold = None,
    no_tune: o.NoTune = False,
    trials: o.Trials = None,
    budget: o.Budget = None,
    timeout: o.Timeout = None,
    no_flush: o.NoFlush = False,
    save: o.Save = None,
    format_: o.Format = None,
    out: o.ReportOut = None,
) -> None:
    """Time a plugin's kernels against a commit's, and exit 1 if one is slower or wrong."""
    from gpubench.analysis.paired import THRESHOLD, is_settled
    from gpubench.cli.output import emit, require_places
    from gpubench.cli.progress import showing_progress
    from gpubench.report.ab import FAILING, ab_page
    from gpubench.runner import Options
    from gpubench.runner.duel import duels
    from gpubench.runner.revisions import base_version

    if not selection.plugins:
        raise InputError("ab compares two versions of a plugin; name this tree's with --plugin FILE")
    least = o.share(threshold, THRESHOLD)
    effort = {"tune": not no_tune, "trials": trials, "budget": budget, "flush": not no_flush, "device": device}
    keywords: dict[str, Any] = selection.keywords() | effort | ({} if timeout is None else {"timeout": timeout})
    require_places(out, *save or ())

    def goes_on(duel: "Duel") -> bool:
        return not is_settled(duel.ratios, least)

    with base_version(selection.plugins, base) as earlier, showing_progress(keywords) as progress:
        info, found = duels(suite, Options(**keywords), earlier, goes_on, progress)
    records = [_record(duel, least) for duel in found]
    page = ab_page(Path(suite).stem, base, info, records)
    emit(page, format_, out)
    for path in save or ():
        emit(page, None, path)
    if any(record["verdict"] in FAILING for record in records):
        raise typer.Exit(1)
    raise typer.Exit(0 if any(record["median_ms"] or record["base_ms"] for record in records) else 3)


def _record(duel: "Duel", threshold: float) -> dict[str, Any]:
    from gpubench.analysis.paired import paired
    from gpubench.analysis.verdict import verdict
    from gpubench.worker import Failed, Measured, Skipped

    job, case, (base, new) = duel.job, duel.job.case, (one.outcome for one in duel.job_results)
    record = {"layer": duel.entry.layer, "op": case.op.name, "pass": case.pass_, "dtype": case.dtype}
    facts = record | {"batch": case.op.batch, "backend": job.backend, "kernel": job.kernel, "pairs": len(duel.ratios)}
    base_ms, new_ms = (one.median_ms if isinstance(one, Measured) else None for one in (base, new))
    figures: dict[str, Any] = {"base_ms": base_ms, "median_ms": new_ms} | dict.fromkeys(("ratio", "low", "high"))
    if isinstance(new, Failed):
        return facts | figures | {"verdict": new.status, "reason": new.reason}
    if isinstance(new, Skipped):
        return (
            facts | figures | {"verdict": "removed" if base_ms else "skipped", "reason": f"in this tree: {new.reason}"}
        )
    if isinstance(base, Failed | Skipped):
        return (
            facts
            | figures
            | {"verdict": "new" if isinstance(base, Skipped) else "mended", "reason": f"in the base: {base.reason}"}
        )
    evidence, (base_ms, new_ms) = (
        paired(duel.ratios),
        map(statistics.median, zip(*duel.times_ms, strict=True)),
    )
    interval = {"ratio": evidence.ratio, "low": evidence.low, "high": evidence.high}
    return (
        facts
        | {"base_ms": base_ms, "median_ms": new_ms}
        | interval
        | {"verdict": verdict(evidence, threshold), "reason": None}
    )
