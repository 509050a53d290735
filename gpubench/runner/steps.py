"""--step: times each network's passes as one launch, at the tiles that its cases won with."""

from gpubench.results.frames import VENDOR
from gpubench.runner.context import Context
from gpubench.suite.chain import Network
from gpubench.worker import Failed, Measured, Skipped
from gpubench.worker.requests import Sampling, TimeStep
from gpubench.worker.supervisor import attempt


def time_steps(context: Context, networks: list[Network], sampling: Sampling) -> None:
    for network in networks:
        for backend in context.backends:
            context.progress.working(f"the whole step on {backend}", None)
            context.recorder.add_step(backend, network[0][1].case, *_step(context, network, backend, sampling))


def _step(
    context: Context, network: Network, backend: str, sampling: Sampling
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
