"""The winners of an earlier run, for --tiles-from."""

from typing import Any

from gpubench.results.format import CaseResult, Run, work_key
from gpubench.worker import Job


def _keys(op: str, shape: dict[str, Any], pass_: str, dtype: str) -> list[str]:
    """The case's own, and then one that it shares with its other batches."""
    return [work_key(op, one, pass_, dtype) for one in (shape, shape | {"batch": None})]


class EarlierTiles:
    """A case at another batch lends its tile when there is no closer one."""

    def __init__(self, run: Run) -> None:
        self._cases = {
            (key, case.backend, case.kernel): case
            for case in run.cases
            if case.status == "ok" and case.tile is not None
            for key in _keys(case.op, case.shape, case.pass_, case.dtype)
        }

    def find(self, job: Job) -> CaseResult | None:
        case = job.case
        keys = [(key, job.backend, job.kernel) for key in _keys(case.op.name, case.shape, case.pass_, case.dtype)]
        return next((self._cases[key] for key in keys if key in self._cases), None)
