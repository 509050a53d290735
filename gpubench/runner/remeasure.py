"""Measures some of a result's cases and steps again, with the same tiles and settings, in a fresh worker."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from gpubench.errors import InputError, MachineError
from gpubench.plugin import load_plugins
from gpubench.results import CaseResult, Run
from gpubench.results.format import Remeasurement, StepResult
from gpubench.results.steps import totals
from gpubench.results.store import record
from gpubench.results.table import Row, read_table, rows_in
from gpubench.runner.doctor import find_devices
from gpubench.runner.jobs import opening_of
from gpubench.runner.options import Options
from gpubench.runner.recorder import outcome_fields
from gpubench.runner.steps import step_request, winner_of
from gpubench.worker import Failed, Measured, Skipped, Supervisor
from gpubench.worker.requests import Confirm
from gpubench.worker.supervisor import attempt


def measure_again(run: Run, jobs: Collection[str], plugins: Sequence[Path], warn: Callable[[str], None]) -> None:
    """Adds a measurement to each case and step of these jobs. A result names no code, so `plugins` must be given."""
    load_plugins(plugins)
    table = read_table(run)
    ran = table[(table["status"] == "ok") & ~table["is_step"]]
    settings = {"flush": bool(ran["flush"].any()), "samples": run.settings.get("samples"), "plugins": plugins}
    options = Options(device=_same_device(run), backends=sorted(set(ran["backend"])), **settings)  # type: ignore[arg-type]
    steps = {total.whole["job"]: total for total in totals(table) if total.whole}
    with Supervisor(opening_of(options, timed=False), options.timeout, warn) as worker:
        hello = worker.hello()
        if hello.device.name != run.device.name:
            raise MachineError(
                f"--confirm: the result is from {run.device.name}, but this machine has {hello.device.name}"
            )

        def measured(row: Row) -> Measured | Failed | Skipped:
            for part in rows_in(steps[row["job"]].cases) if row["is_step"] else [row]:
                if part["kernel"] not in hello.kernels.get((part["backend"], part["op"], part["pass"]), ()):
                    raise InputError(
                        f"--confirm: {part['layer']} ran on {part['implementation']}; name its file with --plugin"
                    )
            if not row["is_step"]:
                winner = winner_of(row)
                return attempt(worker, Confirm(winner.job, winner.tile, None, options.sampling))
            request = step_request(steps[row["job"]], options.sampling)
            return request if isinstance(request, Skipped) else attempt(worker, request)

        again = {
            row["job"]: record(Remeasurement, outcome_fields(measured(row), Remeasurement))
            for row in rows_in(table[table["job"].isin(list(jobs))].drop_duplicates("job"))
        }
    stored: list[CaseResult | StepResult] = [*run.cases, *run.steps]
    for one, job in zip(stored, table["job"], strict=True):
        one.again += [again[job]] if job in again else []


def _same_device(run: Run) -> str:
    if run.device.kind != "cuda":
        return "cpu"
    alike = [device for device in find_devices() if device.name == run.device.name]
    return min(alike, key=lambda device: device.uuid != run.device.uuid).label if alike else "cuda"
