"""Times a whole step as one launch: a run's cases at the tiles that they won with, or a PyTorch module."""

from gpubench.errors import InputError
from gpubench.ops import OPS, Case
from gpubench.results.format import MODULE
from gpubench.results.roofline import VENDOR
from gpubench.results.steps import Total, leading, totals
from gpubench.results.table import Row, read_table, rows_in
from gpubench.runner.context import Context
from gpubench.suite import Entry, Selection, Suite
from gpubench.suite.order import step_order
from gpubench.worker import Failed, Job, Measured, Skipped
from gpubench.worker.requests import Sampling, TimeModule, TimeStep, Winner
from gpubench.worker.supervisor import attempt


def winner_of(row: Row) -> Winner:
    """A case that has passed, as a worker can run it again."""
    if row["op"] not in OPS:
        raise InputError(f"{row['layer']} uses the op '{row['op']}'; name its file with --plugin")
    case = Case(OPS[row["op"]].model_validate(row["shape"]), row["pass"], row["dtype"])
    job = Job(case, row["backend"], row["kernel"], f"{row['layer']} {row['pass']} {row['backend']}")
    return Winner(job, row["tile"] or {}, bool(row["inexact"]), row["median_ms"])


def step_request(total: Total, sampling: Sampling) -> TimeStep | Skipped:
    if not (rows := rows_in(total.launched)):
        return Skipped("it has only collectives, which are timed one by one")
    if missing := next((row for row in rows if row["status"] != "ok"), None):
        return Skipped(f"{missing['layer']} {missing['pass']} is {missing['status']}, and a step needs every case")
    winners = [(row, winner_of(row)) for row in rows if row["weight"]]
    by_entry = {Entry(row["layer"], one.job.case, repeat=row["weight"]): one for row, one in winners}
    try:
        ordered, is_chain = step_order(list(by_entry))
    except ValueError as error:
        return Skipped(str(error))
    places = tuple(place for place, _ in ordered) if is_chain else None
    return TimeStep(tuple(by_entry[entry] for _, entry in ordered), places, sampling)


def time_steps(context: Context, sampling: Sampling, each_backend: bool) -> None:
    """Each step with its fastest kernels and with the baseline's, and if asked on each backend that has every case."""
    every = totals(read_table(context.recorder.run))
    firsts = {total.step: total for total in leading(every)}
    outcomes: dict[TimeStep, Measured | Failed | Skipped] = {}
    for total in every:
        first = firsts[total.step]
        has_all = len(total.cases) == len(first.cases) and (total.launched["status"] == "ok").all()
        is_baseline = total.backend == VENDOR and VENDOR not in context.worker.hello().reserves
        if not (total is first or is_baseline or (each_backend and has_all)):
            continue
        request = step_request(total, sampling)
        if len(total.cases) < len(first.cases):
            request = Skipped(f"it ran only {len(total.cases)} of the step's {len(first.cases)} cases")
        if isinstance(request, TimeStep) and request not in outcomes:
            context.progress.working(f"the whole step on {total.title}", None)
            outcomes[request] = attempt(context.worker, request)
        launches = total.launched.groupby("implementation", sort=False)["weight"].sum().to_dict()
        _record(
            context,
            total,
            total.backend,
            outcomes[request] if isinstance(request, TimeStep) else request,
            launches=launches,
        )


def _record(context: Context, total: Total, backend: str, outcome: Measured | Failed | Skipped, **more: object) -> None:
    first, times = total.cases.iloc[0], total.launched["honest_ms"] * total.launched["weight"]
    parts_ms = float(times.sum()) if len(times) and times.notna().all() else None
    context.recorder.add_step(
        outcome,
        backend=backend,
        dtype=first["dtype"],
        batch=first["batch"],
        step_name=first["step_name"],
        parts_ms=parts_ms,
        **more,
    )


def time_module(context: Context, suite: Suite, selection: Selection, sampling: Sampling) -> None:
    """The PyTorch module that the suite was read from, beside the sum of its layers in PyTorch."""
    if suite.module is None:
        return
    every = totals(read_table(context.recorder.run))
    total = next((one for one in every if one.backend == VENDOR), every[0])
    passes = set(total.cases["pass"])
    is_whole = passes in ({"forward"}, {name for layer in suite.layers for name in layer.passes})
    outcome: Measured | Failed | Skipped = Skipped("--layer, --pass, --batch or --dtype has made the layers unlike it")
    if is_whole and not (selection.layers or selection.batches or selection.dtypes):
        context.progress.working("the module itself", None)
        outcome = attempt(context.worker, TimeModule(context.jobs[0][1].case, suite.module, len(passes) > 1, sampling))
    _record(context, total, MODULE, outcome)
