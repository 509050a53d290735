"""In the worker: a case's kernel on the runner's buffers, with every check around its timing."""

import math
from pathlib import Path

from gpubench.backends import Tile
from gpubench.backends.kernel import Rounding
from gpubench.errors import MachineError
from gpubench.measure.audit import Audit
from gpubench.measure.bench import Bench, BoundTile
from gpubench.measure.dump import write_dump
from gpubench.measure.stopping import WARM_UP_S, Stopping
from gpubench.results.format import Check, Usage
from gpubench.worker.subject import Findings, Subject


def left_to_warm_up_s(bench: Bench, bound: list[BoundTile]) -> float:
    """A GPU's clock falls while the host prepares. A CPU is as warm as the launches that it has just done."""
    done_s = sum(one.first_launch_s for one in bound) if bench.device.info.kind == "cpu" else 0
    return max(WARM_UP_S - done_s, 0)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class CaseSubject(Subject):
    def __init__(self, bench: Bench, tile: Tile, label: str, is_timed: bool = False) -> None:
        self.label, self._bench, self._tile = label, bench, tile
        self._audit = audit = Audit(bench, tile, is_timed)
        # Where launches are dear, the timed ones are the first on this data.
        if not is_timed or audit.failure or not audit.miniature:
            audit.check_seeded(label)
        self.timer, self._bound = audit.bound.timer, [audit.bound]

    @property
    def has_failed(self) -> bool:
        return self._audit.failure is not None

    def add_rival(self, tile: Tile) -> None:
        if not self._audit.has_checked:  # the rival's results would fill in whatever this tile leaves unwritten
            self._audit.check_seeded(self.label)
        self._bound.append(self._bench.bind(tile, self._audit.seeded))
        self.rival = tile, self._bound[-1].timer

    def warm_up_s(self, stopping: Stopping) -> float:
        """Where a CPU's samples are spread over a span, its first few cold ones do not move the median."""
        is_spread = self._bench.device.info.kind == "cpu" and stopping.span_s
        return 0 if is_spread else left_to_warm_up_s(self._bench, self._bound)

    def dump(self, path: Path) -> None:
        try:
            write_dump(path, self._bench.case, self._bench.reference.real.inputs, self._bench.outputs())
        except OSError as error:
            raise MachineError(f"cannot write {path}: {error.strerror}") from None

    def findings(self, samples_ms: list[float], is_overwritten: bool) -> Findings:
        self._audit.check_timed(is_overwritten)
        return self.finish()

    def finish(self) -> Findings:
        """Does the rest of the checks."""
        checked, kernel = self._audit.finish(), self._bench.kernel
        verdict, usage = checked.verdict, checked.bound.timer.launch.usage
        check = Check(
            error=_finite(verdict.error),
            bound=verdict.bounds.worst,
            rms_error=_finite(verdict.rms_error),
            rms_bound=_finite(verdict.bounds.rms),
            exact=checked.exact,
            inexact=checked.rounding is Rounding.INEXACT,
            rounds_sums=checked.rounding is Rounding.SUMS,
            hard_data=list(checked.hard_data),
            metrics={name: value for name, value in checked.metrics.items() if math.isfinite(value)},
        )
        return Findings(
            verdict.failure, check, Usage(**usage) if usage else None, kernel.flags(), kernel.tile_fill(self._tile)
        )
