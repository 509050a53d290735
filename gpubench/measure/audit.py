"""Every check of one tile, in order. The launch that is timed is the launch that is checked.

It is bound on other inputs than it is timed on: on integers, which is the exact check, or else on zeros or on rows that
repeat differently. After the timing it is launched again and again, and then on each set of the op's hard data, always
with its inputs changed in place and its outputs poisoned.
"""

import time
from dataclasses import dataclass, field, replace

from gpubench.backends import Kernel, Tile
from gpubench.measure.bench import Bench, BoundTile
from gpubench.measure.check import Ruling, bounds_for
from gpubench.measure.reference import INTEGER, REPEATING_SOONER, SEEDED, Dataset, Reference
from gpubench.ops import Op
from gpubench.ops.bounds import Bounds


@dataclass(frozen=True)
class _Repeats:
    least: int
    most: int
    seconds: float


# A fault that comes and goes needs many launches to show. The built-in kernels have had theirs in the tests.
_REPEATS = {True: _Repeats(1, 16, 0.02), False: _Repeats(20, 256, 1.0)}

_STALE = (
    "It is right when bound afresh on these inputs, so it relies on what it did in bind or in an earlier launch. "
    "Every launch must do all of the work; an input that is only prepared once can be declared with constant=[...]"
)
_SIDE_STREAM = (
    "That was a replay of its graph, and it is right when launched directly: does all of its work go to the stream "
    "that it is given?"
)
_ROUNDS_MORE = (
    "It is within the bounds of an inexact algorithm. If it is one by design (Winograd, FFT, a running sum, plain log "
    "space), declare inexact=True"
)


@dataclass(frozen=True)
class Checked:
    verdict: Ruling  # on the seeded data, with the first failure on any
    bound: BoundTile
    exact: str = "none"  # passed, failed, skipped (an inexact algorithm) or none (the op has no exact check)
    inexact: bool = False  # held to the wider bounds
    metrics: dict[str, float] = field(default_factory=dict)
    hard_data: tuple[str, ...] = ()  # the sets that it passed


def kernel_bounds(kernel: Kernel, inexact: bool) -> Bounds:
    bounds = bounds_for(kernel.case, inexact, kernel.extra_roundings())
    if kernel.is_library and kernel.case.precision.output.roundoff:
        bounds = replace(bounds, stored_as=kernel.case.precision.output)
    return replace(bounds, is_normwise=True) if inexact and kernel.inexact else bounds


def timed_dataset(kernel: Kernel, reference: Reference, inexact: bool) -> Dataset:
    """Where launches are dear the reference is too, so rows repeat.

    The kernel is bound and checked on data with another period first, which tells apart the rows that are alike here.
    """
    return reference.quickest if kernel.miniature() and not inexact else SEEDED


def verify(bench: Bench, tile: Tile, label: str = "check") -> Checked:
    """Every check, with no timing between them."""
    audit = Audit(bench, tile)
    audit.check_seeded(label)
    return audit.finish()


class Audit:
    """Binds the tile, and leaves it on the seeded data, ready to be timed."""

    def __init__(self, bench: Bench, tile: Tile, is_timed: bool = False) -> None:
        self._bench, self._kernel, self._tile = bench, bench.kernel, tile
        self.failure: str | None = None
        self._exact, self._metrics = "none", dict[str, float]()
        # In 16 bits a library rounds partial sums, and gives the weights' gradient in 16 bits too.
        rounds_more = self._kernel.is_library and bench.case.precision.output.roundoff > 0
        self._inexact = self._kernel.inexact or rounds_more
        self._verdict: Ruling | None = None
        # Where launches are dear, the checks that take many of them run on a small case of the same kind.
        self.miniature = self._kernel.miniature()
        self.seeded = timed_dataset(self._kernel, bench.reference, self._inexact) if is_timed else SEEDED

        constant, is_exact = bool(self._kernel.constant), bench.case.op.is_exact
        if is_exact or self.seeded != SEEDED:
            self.bound = bench.bind(tile, INTEGER if is_exact else REPEATING_SOONER, blind=constant)
            if constant or self.bound.timer.method == "graph":
                bench.launch(self.bound)
            if is_exact:
                self._check_exact()
            else:
                self._check(REPEATING_SOONER, self.bound, self._bounds)
            self.bound = self._moved_to(self.seeded, self.bound)
        else:
            self.bound = bench.bind(tile, blind=True)

    def check_seeded(self, label: str = "check") -> None:
        self._bench.launch(self.bound, label)
        self._judge_seeded("")

    def check_timed(self, is_overwritten: bool) -> None:
        """Checks what the timed launches left, or if another tile has written since, one launch more."""
        if is_overwritten:
            self._bench.launch(self.bound)
        self._judge_seeded("after repeated launches, " if self._verdict else "")

    def finish(self) -> Checked:
        """The checks that follow the timing."""
        assert self._verdict is not None
        passed: tuple[str, ...] = ()
        if not self.failure and self.miniature:
            bench = Bench(self._bench.device, self.miniature, self._bench.reference.for_case(self.miniature.case))
            small = verify(bench, self._tile)
            self.failure = small.verdict.failure and f"on a slice of the case, {small.verdict.failure}"
            passed = small.hard_data
        elif not self.failure:
            self._repeat()
            passed = tuple(dataset.name for dataset in self._bench.reference.hard_sets if self._passes(dataset))
        verdict = replace(self._verdict, failure=self.failure)
        return Checked(verdict, self.bound, self._exact, self._inexact, self._metrics, passed)

    @property
    def _bounds(self) -> Bounds:
        return kernel_bounds(self._kernel, self._inexact)

    def _moved_to(self, dataset: Dataset, bound: BoundTile) -> BoundTile:
        """The same launch on other inputs, unless the kernel may keep some, and so has to be bound to each set."""
        if self._kernel.constant:
            return self._bench.bind(self._tile, dataset, blind=True)
        self._bench.switch(bound, dataset)
        return bound

    def _check_exact(self) -> None:
        failure = self._bench.inspect(self.bound, self._bounds, for_later_runs=True).failure
        if not failure:
            self._exact = "passed"
        elif (self._inexact or self._kernel.is_vendor) and self._bench.loaded:
            self._exact, self._inexact = "skipped", True
        else:
            self._exact = "failed"
            self._fail(f"on {INTEGER.name}, {failure}", self.bound)

    def _judge_seeded(self, when: str) -> None:
        bench, is_first = self._bench, self._verdict is None
        verdict = bench.inspect(self.bound, self._bounds, for_later_runs=True)
        if is_first:
            self._verdict, op = verdict, bench.case.op
            if bench.case.pass_ == "forward" and type(op).metrics is not Op.metrics:
                self._metrics = op.metrics(bench.reference.inputs(SEEDED), bench.outputs())
        if verdict.failure and not self.failure:
            self._fail(f"{when or f'on {self.seeded.name}, '}{verdict.failure}", self.bound)

    def _repeat(self) -> None:
        rule, began = _REPEATS[self._kernel.name == "builtin"], time.perf_counter()
        for count in range(rule.most):
            if self.failure or (count >= rule.least and time.perf_counter() - began > rule.seconds):
                return
            self._bench.launch(self.bound)
            if failure := self._bench.inspect(self.bound, self._bounds, inputs_too=False).failure:
                self._fail(f"after repeated launches, {failure}", self.bound)

    def _passes(self, dataset: Dataset) -> bool:
        if self.failure:
            return False
        # A vendor's inexact algorithm mixes elements' errors, as a declared one does.
        bounds = replace(self._bounds, is_normwise=True) if self._inexact else self._bounds
        if dataset.is_exact and self._inexact:
            dataset = replace(dataset, is_exact=False)
        bound = self._moved_to(dataset, self.bound)
        self._bench.launch(bound)
        self._check(dataset, bound, bounds)
        return not self.failure

    def _check(self, dataset: Dataset, bound: BoundTile, bounds: Bounds) -> None:
        if failure := self._bench.inspect(bound, bounds, for_later_runs=True).failure:
            self._fail(f"on {dataset.name}, {failure}", bound)

    def _fail(self, failure: str, bound: BoundTile) -> None:
        advice = self._advice(bound) if self._bench.loaded else None
        self.failure = f"{failure}. {advice}" if advice else failure

    def _advice(self, bound: BoundTile) -> str | None:
        """What further launches show of a failure's cause. They leave the data that failed loaded."""
        bench, dataset = self._bench, self._bench.loaded
        assert dataset is not None
        if bound.timer.method == "graph":
            bench.launch_directly(bound)
            if not bench.inspect(bound, self._bounds).failure:
                return _SIDE_STREAM
        if self._kernel.name == "builtin":
            return None
        if not bench.inspect(bench.bind(self._tile, dataset), self._bounds).failure:
            return _STALE
        if self._inexact:
            return None
        wide = replace(bounds_for(bench.case, True, self._kernel.extra_roundings()), is_normwise=True)
        return (
            None
            if bench.inspect(bench.bind(self._tile, SEEDED if dataset.is_exact else dataset), wide).failure
            else _ROUNDS_MORE
        )
