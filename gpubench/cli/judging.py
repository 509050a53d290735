"""Reads a history and judges a result against it, for `gate`, `accept` and `nightly`."""

import itertools
import time
from collections.abc import Sequence
from pathlib import Path

from gpubench.analysis import blind_spots
from gpubench.analysis.gate import Finding, gate
from gpubench.analysis.judgement import MOST_NEEDED
from gpubench.cli.output import say, warn
from gpubench.errors import InputError
from gpubench.results import Run
from gpubench.results.acceptance import read_acceptances
from gpubench.results.format import MODULE
from gpubench.results.history import Station, history_of
from gpubench.results.table import read_table

# Disturbances come and go for many seconds, so a case that stays slow is measured for at least this long.
_CONFIRMATION_S = 60


class Judge:
    def __init__(self, run: Run, folder: Path, threshold: float) -> None:
        if run.is_verify:
            raise InputError(f"{run.path}: it is from gpubench verify, and has no times to judge")
        if not folder.is_dir():
            raise InputError(f"--history: {folder} is not a folder; for a first run, create it empty")
        table, station = read_table(folder, warn), Station.of(run)
        stations = history_of(table, before=run.started)
        self._run, self._history, self._threshold = run, stations.get(station, {}), threshold
        self._acceptances = read_acceptances(folder, warn)
        elsewhere = None
        if stations and station not in stations:
            elsewhere = f"{folder} has no earlier run on {station}, only on {', '.join(map(str, stations))}"
        self.later_runs = blind_spots.later_runs(run, table)
        doubts = blind_spots.renamed_suite(run, self._history), blind_spots.mixed_machines(self._history)
        self.warnings = list(filter(None, (elsewhere, self.later_runs, *doubts)))
        for warning in self.warnings:
            warn(warning)

    def findings(self, remeasured: Sequence[Run] = ()) -> list[Finding]:
        return gate(self._run, self._history, self._acceptances, self._threshold, remeasured)

    def confirmed(self, plugins: Sequence[Path]) -> list[Finding]:
        """Measures each suspect again until it has a normal time, or has stayed slow through any disturbance."""
        from gpubench.runner import Progress
        from gpubench.runner.remeasure import measure_again

        findings, remeasured = self.findings(), list[Run]()
        deadline, announced = time.monotonic() + _CONFIRMATION_S, 0
        for attempt in itertools.count(1):
            suspects = [finding for finding in findings if finding.suspect and finding.key.backend != MODULE]
            is_settled = attempt >= MOST_NEEDED or (attempt > 2 and all(finding.fails for finding in suspects))
            if not suspects or (is_settled and time.monotonic() > deadline):
                break
            if len(suspects) != announced:
                announced = len(suspects)
                say(f"Measuring again what was slower: {announced} of {len(findings)} cases.")
            remeasured += measure_again(self._run, {finding.key for finding in suspects}, plugins, Progress())
            findings = self.findings(remeasured)
        return findings
