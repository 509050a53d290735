"""The result file: its format, reading and writing it, and the one table that results are read into."""

from gpubench.results.format import FAILED, CaseResult, Run, Trial
from gpubench.results.store import read_run, write_run

__all__ = ["FAILED", "CaseResult", "Run", "Trial", "read_run", "write_run"]
