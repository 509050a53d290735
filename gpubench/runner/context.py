"""What every kind of run works with: its jobs, its worker and compilers, and where its results go."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpubench.results.format import UNTUNED
from gpubench.runner.earlier import EarlierTiles
from gpubench.runner.job_result import JobResult
from gpubench.runner.progress import Progress
from gpubench.runner.recorder import Recorder
from gpubench.suite import Entry
from gpubench.worker import Failed, Job, Skipped, Worker
from gpubench.worker.compilers import Compilers
from gpubench.worker.replies import Plan
from gpubench.worker.requests import MakePlan
from gpubench.worker.supervisor import attempt


@dataclass(frozen=True)
class Context:
    jobs: list[tuple[Entry, Job]]
    worker: Worker
    compilers: Compilers
    recorder: Recorder
    progress: Progress
    warn: Callable[[str], None]
    earlier: EarlierTiles | None

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(job.backend for _, job in self.jobs))

    def plan(self, entry: Entry, job: Job) -> Plan | Skipped | Failed:
        if not job.kernel:
            return Skipped(f"this backend has no kernel for {job.case.op.name}")
        earlier = self.earlier.find(job) if self.earlier else None
        plan = attempt(self.worker, MakePlan(job, entry.tile, entry.search, earlier.tile if earlier else None))
        if isinstance(plan, Plan) and self.earlier and (earlier is None or UNTUNED in earlier.flags):
            return replace(plan, notes=(*plan.notes, "--tiles-from has no tuned tile for this case, so it ran untuned"))
        return plan

    def record(self, entry: Entry, job: Job, job_result: JobResult) -> None:
        self.progress.finished(self.recorder.add(entry, job, job_result))
