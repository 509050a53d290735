"""Times a whole step as one launch: a network's passes at the tiles that they won with, or a PyTorch module."""

from gpubench.results.format import MODULE
from gpubench.results.frames import VENDOR
from gpubench.results.weights import step_weights
from gpubench.runner.context import Context
from gpubench.suite import Entry, Selection, Suite
from gpubench.suite.order import step_order
from gpubench.worker import Failed, Measured, Skipped
from gpubench.worker.requests import Sampling, TimeModule, TimeStep, Winner
from gpubench.worker.supervisor import attempt


def time_steps(context: Context, sampling: Sampling, each_backend: bool) -> None:
    groups: dict[tuple[str, int, str], dict[Entry, Winner]] = {}
    for (entry, job), case in zip(context.jobs, context.recorder.run.cases, strict=True):
        if case.median_ms and entry.repeat and not entry.variant_of and job.kernel == "builtin":
            winner = Winner(job, case.tile or {}, bool(case.check and case.check.inexact), case.median_ms)
            groups.setdefault((case.dtype, case.batch, job.backend), {})[entry] = winner
    for (dtype, batch, backend), winners in groups.items():
        context.progress.working(f"the whole step on {backend}", None)
        ordered, is_chain = step_order(list(winners))
        order = tuple(winners[entry] for _, entry in ordered)
        places = tuple(place for place, _ in ordered) if is_chain else None
        outcome = attempt(context.worker, TimeStep(order, places, sampling))
        parts_ms = sum(one.median_ms for one in order)
        context.recorder.add_step(outcome, backend=backend, dtype=dtype, batch=batch, parts_ms=parts_ms)


def time_module(context: Context, suite: Suite, selection: Selection, sampling: Sampling) -> None:
    """The PyTorch module that the suite was read from, beside the sum of its layers in PyTorch."""
    if suite.module is None:
        return
    first, cases = context.jobs[0][1], context.recorder.run.cases
    passes = {case.pass_ for case in cases}
    is_whole = passes in ({"forward"}, {name for layer in suite.layers for name in layer.passes})
    outcome: Measured | Failed | Skipped = Skipped("--layer, --pass, --batch or --dtype has made the layers unlike it")
    if is_whole and not (selection.layers or selection.batches or selection.dtypes):
        context.progress.working("the module itself", None)
        outcome = attempt(context.worker, TimeModule(first.case, suite.module, len(passes) > 1, sampling))
    parts = [
        (case, weight)
        for case, weight in zip(cases, step_weights(cases), strict=True)
        if (case.backend, case.kernel) == (VENDOR, "builtin")
    ]
    parts_ms = (
        sum((case.median_ms or 0) * weight for case, weight in parts)
        if all(case.median_ms for case, _ in parts)
        else None
    )
    dtype, batch = first.case.dtype, first.case.op.batch
    context.recorder.add_step(outcome, backend=MODULE, dtype=dtype, batch=batch, parts_ms=parts_ms or None)
