"""A device's ceilings, which are cached until a case beats one, and the floor under its times."""

import json
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpubench.backends.registry import ceilings_packages
from gpubench.cache import append_line, cache_dir, logged_lines
from gpubench.files import PACKAGE, digest
from gpubench.results import CaseResult
from gpubench.results.roofline import least_times
from gpubench.runner.context import Context
from gpubench.sources import source_digest
from gpubench.worker import WorkerFailure
from gpubench.worker.requests import MeasureCeilings, MeasureFloors


class Ceilings:
    """Keeps the run's `ceilings` and `launch_floor_ms`."""

    def __init__(self, context: Context, dtypes: Sequence[str], afresh: bool) -> None:
        self._context, self._run = context, context.recorder.run
        packages = ceilings_packages(self._run.device.kind)
        probes = source_digest(*(PACKAGE.parent.joinpath(*package.split(".")) for package in packages))
        self._path = cache_dir() / "ceilings" / f"{digest(replace(self._run.device, index=0), probes)}.jsonl"
        self._wanted = list(dict.fromkeys(["copy", "float32", *dtypes])) if dtypes else []
        self._known: dict[str, float] = {}
        self._questioned: set[str] = set()
        for line in [] if afresh else logged_lines(self._path):
            with suppress(ValueError, TypeError, AttributeError, RecursionError):
                self._known |= {name: float(value) for name, value in json.loads(line).items()}
        self._measure([name for name in self._wanted if name not in self._known])
        with suppress(WorkerFailure):  # a device that cannot launch nothing fails every case, with the reason
            self._run.launch_floor_ms = context.worker.ask(MeasureFloors())

    def question(self, case: CaseResult) -> None:
        """Measures again, once a run, each ceiling that a case has beaten: it may date from a slow spell."""
        least = least_times(case, self._run.ceilings) if case.median_ms is not None else {}
        if beaten := [
            name for name, ms in least.items() if ms > (case.median_ms or 0) and name not in self._questioned
        ]:
            self._context.progress.working("measuring a ceiling again", None)
            self._questioned.update(beaten)
            self._measure(beaten)
            self._context.recorder.flag_again()

    def _measure(self, names: list[str]) -> None:
        try:
            measured = self._context.worker.ask(MeasureCeilings(tuple(names))) if names else {}
        except WorkerFailure as failure:
            self._context.warn(f"the device's ceilings could not be measured, so there is no roofline: {failure}")
        else:
            # A disturbance can only lower a rate, so the highest seen is the truest.
            if best := {name: max(measured.get(name, 0.0), self._known.get(name, 0.0)) for name in names}:
                self._known |= best
                append_line(self._path, json.dumps(best), self._context.warn)
        self._run.ceilings = {name: self._known[name] for name in self._wanted if self._known.get(name)}
