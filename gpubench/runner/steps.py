"""Times a whole step as one launch: a network's passes at the tiles that they won with, or a PyTorch module."""

from gpubench.results.format import MODULE
from gpubench.results.frames import VENDOR
from gpubench.results.weights import step_weights
from gpubench.runner.context import Context
from gpubench.suite import Selection, Suite
from gpubench.suite.chain import OrderedCases
from gpubench.worker import Failed, Measured, Skipped
from gpubench.worker.requests import Sampling, TimeModule, TimeStep
from gpubench.worker.supervisor import attempt


def time_steps(context: Context, networks: list[OrderedCases], sampling: Sampling) -> None:
    for network in networks:
        for backend in context.backends:
            context.progress.working(f"the whole step on {backend}", None)
            context.recorder.add_step(backend, network[0][1].case, *_step(context, network, backend, sampling))


def _step(
    context: Context, network: OrderedCases, backend: str, sampling: Sampling
) -> tuple[Measured | Failed | Skipped, float | None]:
    """Its outcome, and the sum of its cases' own times."""
    if backend == VENDOR:
        return Skipped("PyTorch allocates its own outputs, so its passes share no buffers"), None
    own = {
        entry: (job, result)
        for (entry, job), result in zip(context.jobs, context.recorder.run.cases, strict=True)
        if (job.backend, job.kernel, result.status) == (backend, "builtin", "ok")
    }
    if missing := [entry for _, entry in network if entry not in own]:
        return Skipped(f"{missing[0].layer} {missing[0].case.pass_} has no builtin kernel that passed"), None
    links = tuple((place, own[entry][0], own[entry][1].tile or {}) for place, entry in network)
    return attempt(context.worker, TimeStep(links, sampling)), sum(own[entry][1].median_ms or 0 for _, entry in network)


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
    context.recorder.add_step(MODULE, first.case, outcome, parts_ms or None)
