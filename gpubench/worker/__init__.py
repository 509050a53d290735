"""The worker process, which alone touches kernels and devices, and both ends of the conversation with it."""

from gpubench.worker.replies import Failed, Measured, Passed, Skipped
from gpubench.worker.requests import Job
from gpubench.worker.supervisor import Supervisor, Worker, WorkerFailure

__all__ = ["Failed", "Job", "Measured", "Passed", "Skipped", "Supervisor", "Worker", "WorkerFailure"]
