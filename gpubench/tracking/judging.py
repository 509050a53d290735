"""Reads a history and judges a result against it, for `gate`, `accept` and `nightly`."""

import itertools
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd

from gpubench.analysis.gate import gate
from gpubench.analysis.judgement import MOST_NEEDED
from gpubench.errors import InputError
from gpubench.report import Page
from gpubench.report.gate import gate_page
from gpubench.results import Run
from gpubench.results.acceptance import read_acceptances
from gpubench.results.format import MODULE
from gpubench.results.table import read_table
from gpubench.units import counted

Say = Callable[[str], None]

# Disturbances come and go for many seconds, so a case that stays slow is measured for at least this long.
_CONFIRMATION_S = 60
_CLOCKS_DIFFER = timedelta(minutes=10)  # between machines that share a history


class Judge:
    def __init__(self, run: Run, folder: Path, threshold: float | None, warn: Say) -> None:
        if run.is_verify or not run.cases:
            origin = "is from gpubench verify, and " if run.is_verify else ""
            raise InputError(f"{run.path}: it {origin}has no times to judge")
        if not folder.is_dir():
            raise InputError(f"--history: {folder} is not a folder; for a first run, create it empty")
        self._run, self._folder, self._threshold, self._warn = run, folder, threshold, warn
        table = read_table(folder, run, skipped=warn)
        self._earlier, own = table[table["source"] == 0], table[table["source"] == 1].iloc[0]
        self._number, self._acceptances = own["number"], read_acceptances(folder, warn)
        runs = self._earlier.drop_duplicates("number")
        dates, before = runs.loc[runs["history"] == own["history"], "started"], runs[runs["started"] < run.started]
        # A run that began later is no fault: nights overlap, and old ones are judged again. One in the future is.
        self.is_clock_wrong = bool((dates > datetime.now(UTC) + _CLOCKS_DIFFER).any() and dates.max() > run.started)
        self.warnings = []
        if len(before) and own["history"] not in set(before["history"]):
            others = ", ".join(before["history"].unique())
            self.warnings.append(f"{folder} has no earlier run on {own['history']}, only on {others}")
        ended = run.started + timedelta(seconds=run.seconds or 0) + _CLOCKS_DIFFER
        if later := int((dates > ended).sum()):
            self.warnings.append(
                f"the history has {counted(later, 'run')} dated after this one ({run.started:%Y-%m-%d}), up to "
                f"{dates.max():%Y-%m-%d}, which the gate leaves out. If this run is the newest, a clock is wrong."
            )
        for warning in self.warnings:
            warn(warning)

    def findings(self) -> pd.DataFrame:
        table = pd.concat([self._earlier, read_table(self._run).assign(number=self._number)], ignore_index=True)
        return gate(table, self._number, self._acceptances, self._threshold)

    def page(self) -> Page:
        return gate_page(self._run, self.findings(), self._folder, self.warnings)

    def confirm(self, plugins: Sequence[Path], say: Say) -> bool:
        """Measures each suspect again until it has a normal time, or has stayed slow through any disturbance.

        The run gains those times. Returns whether there were any.
        """
        from gpubench.runner.remeasure import measure_again

        deadline, announced = time.monotonic() + _CONFIRMATION_S, 0
        for attempt in itertools.count(1):
            findings = self.findings()
            suspects = findings[findings["suspect"] & (findings["backend"] != MODULE)]
            is_settled = attempt >= MOST_NEEDED or (attempt > 2 and (suspects["verdict"] == "regression").all())
            if suspects.empty or (is_settled and time.monotonic() > deadline):
                break
            if len(suspects) != announced:
                announced = len(suspects)
                say(f"Measuring again what was slower: {announced} of {len(findings)} cases.")
            measure_again(self._run, set(suspects["job"]), plugins, self._warn)
        return bool(announced)
