"""Every check of one tile, in order. The launch that is timed is the launch that is checked.

It is bound on other inputs than it is timed on: on integers, which is the exact check, or else on zeros or on rows that
repeat differently. After the timing it is launched again and again, and then on each set of the op's hard data, always
with its inputs changed in place and its outputs poisoned.
"""

import time
from dataclasses import dataclass, field, replace

from gpubench.backends import Tile
from gpubench.backends.kernel import Origin, Rounding
from gpubench.measure.bench import Bench, BoundTile
from gpubench.measure.check import Ruling
from gpubench.measure.reference import REPEATING_SOONER, SEEDED, Dataset
from gpubench.measure.standard import standard_for, timed_dataset
from gpubench.ops import Op

_KEPT_TURNS = 2  # whose passes later runs remember. More would crowd the others out of the ledger
_STALE = (
    "It is right when bound afresh on these inputs, so it relies on what it did in bind or in an earlier launch. "
    "Every launch must do all of the work; an input that is only prepared once can be declared with constant=[...]"
)
_SIDE_STREAM = (
    "That was a replay of its graph, and it is right when launched directly: does all of its work go to the stream "
    "that it is given?"
)
_ROUNDS_MORE = {
    Rounding.SUMS: "It is right for a kernel that rounds partial sums or other intermediate results to 16 bits. If it "
    "does so by design, declare rounds_sums=True",
    Rounding.INEXACT: "It is within the bounds of an inexact algorithm. If it is one by design (Winograd, FFT, a "
    "running sum, plain log space), declare inexact=True",
}


@dataclass(frozen=True)
class Checked:
    verdict: Ruling  # on the seeded data, with the first failure on any
    bound: BoundTile
    exact: str = "none"  # passed, failed, skipped (an inexact algorithm) or none (the op has no exact check)
    rounding: Rounding = Rounding.ONCE  # what it was held to
    metrics: dict[str, float] = field(default_factory=dict)
    hard_data: tuple[str, ...] = ()  # the kinds that it passed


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
        self._standard = standard_for(self._kernel)
        self._verdict: Ruling | None = None
        # Where launches are dear, the checks that take many of them run on a small case of the same kind.
        self.miniature = self._kernel.miniature()
        self.seeded = timed_dataset(self._kernel, bench.reference) if is_timed else SEEDED

        constant, exact_sets = bool(self._kernel.constant), self._standard.exact_sets(bench.reference)
        # Whether a launch on poisoned outputs has been checked, which shows any element that the tile leaves unwritten.
        self.has_checked = bool(exact_sets) or self.seeded != SEEDED
        if self.has_checked:
            self.bound = bench.bind(tile, exact_sets[0] if exact_sets else REPEATING_SOONER, blind=constant)
            if constant or self.bound.timer.method == "graph":
                bench.launch(self.bound)
            if exact_sets:
                self._check_exact(exact_sets)
            else:
                self._check(REPEATING_SOONER, self.bound)
            self.bound = self._moved_to(self.seeded, self.bound)
        else:
            self.bound = bench.bind(tile, blind=True)

    def check_seeded(self, label: str = "check") -> None:
        self._bench.launch(self.bound, label)
        self._judge_seeded("")
        self.has_checked = True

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
            passed = self._check_hard_data()
        verdict = replace(self._verdict, failure=self.failure)
        return Checked(verdict, self.bound, self._exact, self._standard.rounding, self._metrics, passed)

    def _moved_to(self, dataset: Dataset, bound: BoundTile) -> BoundTile:
        """The same launch on other inputs, unless the kernel may keep some, and so has to be bound to each set."""
        if self._kernel.constant:
            return self._bench.bind(self._tile, dataset, blind=True)
        self._bench.switch(bound, dataset)
        return bound

    def _check_exact(self, sets: list[Dataset]) -> None:
        """The first of the sets has been launched."""
        self._exact = "passed"
        for dataset in sets:
            bound = self._launched_on(dataset) if dataset.turn else self.bound
            if not (failure := self._failure_on(dataset, bound)):
                continue
            if self._bench.loaded and self._standard.excuses(self._bench.outputs()):
                self._exact, self._standard = "skipped", standard_for(self._kernel, missed_exact=True)
            else:
                self._exact = "failed"
                self._fail(f"on {dataset.name}, {failure}", bound)
            return

    def _judge_seeded(self, when: str) -> None:
        bench, is_first = self._bench, self._verdict is None
        verdict = bench.inspect(self.bound, self._standard.bounds, for_later_runs=True)
        if is_first:
            self._verdict, op = verdict, bench.case.op
            if bench.case.pass_ == "forward" and type(op).metrics is not Op.metrics:
                self._metrics = op.metrics(bench.reference.inputs(SEEDED), bench.outputs())
        if verdict.failure and not self.failure:
            self._fail(f"{when or f'on {self.seeded.name}, '}{verdict.failure}", self.bound)

    def _repeat(self) -> None:
        rule, began = self._standard.scrutiny, time.perf_counter()
        for count in range(rule.most_repeats):
            if self.failure or (count >= rule.least_repeats and time.perf_counter() - began > rule.repeating_s):
                return
            self._bench.launch(self.bound)
            if failure := self._bench.inspect(self.bound, self._standard.bounds, inputs_too=False).failure:
                self._fail(f"after repeated launches, {failure}", self.bound)

    def _check_hard_data(self) -> tuple[str, ...]:
        """The kinds that it passes, before any failure."""
        passed = []
        for dataset in self._standard.hard_sets(self._bench.reference):
            if not self.failure:
                self._check(dataset, self._launched_on(dataset))
            if not self.failure and dataset.turn == 0:
                passed.append(dataset.name)
        return tuple(passed)

    def _launched_on(self, dataset: Dataset) -> BoundTile:
        bound = self._moved_to(dataset, self.bound)
        self._bench.launch(bound)
        return bound

    def _failure_on(self, dataset: Dataset, bound: BoundTile) -> str | None:
        bounds = self._standard.bounds_on(dataset)
        return self._bench.inspect(bound, bounds, for_later_runs=dataset.turn < _KEPT_TURNS).failure

    def _check(self, dataset: Dataset, bound: BoundTile) -> None:
        if failure := self._failure_on(dataset, bound):
            self._fail(f"on {dataset.name}, {failure}", bound)

    def _fail(self, failure: str, bound: BoundTile) -> None:
        advice = self._advice(bound) if self._bench.loaded else None
        self.failure = f"{failure}. {advice}" if advice else failure

    def _advice(self, bound: BoundTile) -> str | None:
        """What further launches show of a failure's cause. They leave the data that failed loaded."""
        bench, dataset = self._bench, self._bench.loaded
        assert dataset is not None
        bounds = self._standard.bounds_on(dataset)
        if bound.timer.method == "graph":
            bench.launch_directly(bound)
            if not bench.inspect(bound, bounds).failure:
                return _SIDE_STREAM
        if self._kernel.origin is not Origin.PLUGIN:
            return None
        if not bench.inspect(bench.bind(self._tile, dataset), bounds).failure:
            return _STALE
        return self._what_to_declare(dataset)

    def _what_to_declare(self, failed: Dataset) -> str | None:
        """In 16 bits, no kernel is told to call itself inexact: one that has lost a term would look like one."""
        if self._standard.rounding is not Rounding.ONCE:
            return None
        bench = self._bench
        rounding = Rounding.SUMS if bench.case.precision.output.roundoff else Rounding.INEXACT
        wider = standard_for(self._kernel, rounding=rounding)
        for dataset in (*wider.exact_sets(bench.reference), SEEDED if failed.is_exact else failed):
            failure = bench.inspect(bench.bind(self._tile, dataset), wider.bounds_on(dataset)).failure
            if failure and not (dataset.is_exact and wider.excuses(bench.outputs())):
                return None
        return _ROUNDS_MORE[rounding]
