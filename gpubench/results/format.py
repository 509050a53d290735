"""Format 1 of the result file. Fields are only ever added, with defaults, and unknown ones are passed over."""

import json
import math
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, cast

from msgspec import Meta, Struct, field

from gpubench.devices import DeviceInfo
from gpubench.devices.conditions import CardState, Conditions
from gpubench.ops import Case
from gpubench.suite.model import LeftOut
from gpubench.suite.serving import Serving

FORMAT = 1
FAILED = ("wrong", "crashed", "timeout")
UNTUNED = "untuned"  # the flag of a case that the tuning budget never reached

JOINT = "joint"  # the flag of a backward pass that a library cannot run apart from the other
# The backends of a step that has each case at its fastest, and of one that is a PyTorch module's own.
BEST, MODULE = "best", "module"

Status = Literal["ok", "wrong", "crashed", "timeout", "skipped"]
Milliseconds = Annotated[float, Meta(ge=0)]


def in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def gravest(exit_codes: Iterable[int]) -> int:
    """One exit code for several. A failure comes before what could not be done, and with none nothing was done."""
    codes = set(exit_codes)
    return 1 if 1 in codes else max(codes, default=3)


class Trial(Struct, kw_only=True):
    tile: dict[str, int]
    status: Literal["ok", "wrong", "crashed", "timeout", "invalid", "compile_error"]
    reason: str | None = None
    median_ms: Milliseconds | None = None
    batch: int | None = None  # when it ran on a slice of the batch
    share: float | None = None  # of the case's work, when it ran on any slice
    cached: bool = False


class Timing(Struct, kw_only=True):
    method: str  # graph, launch or clock
    flush: bool


class Check(Struct, kw_only=True):
    """Errors are over the summed terms' magnitudes, and null where an output was NaN."""

    error: float | None
    bound: float
    rms_error: float | None = None
    rms_bound: float | None = None
    exact: str = "none"  # passed, failed, skipped or none
    inexact: bool = False  # the bounds are those of an algorithm that rounds more by design
    rounds_sums: bool = False  # it may round partial sums to 16 bits, so its exact check was on sparse integers
    hard_data: list[str] = field(default_factory=list)  # the sets of the op's that it passed
    metrics: dict[str, float] = field(default_factory=dict)  # of a loss's output, such as perplexity


class Baseline(Struct, kw_only=True):
    """The better of the suite's tile and the default, and its time over the winner's when they were timed together."""

    tile: dict[str, int]
    gain: float


class Usage(Struct, kw_only=True):
    """What the case's main GPU kernel takes."""

    threads: int
    registers: int
    shared_bytes: int
    local_bytes: int
    occupancy: float
    blocks: int | None = None  # of its grid
    resident_blocks: int | None = None  # that fit on a multiprocessor


class Sample(Struct, kw_only=True):
    """One sample of a sustained measurement."""

    seconds: float
    ms: Milliseconds
    clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None


class Examination(Struct, kw_only=True):
    """What a health probe found besides its time."""

    card: CardState | None = None
    figures: dict[str, float] = field(default_factory=dict)  # tested_bytes, or the GB/s to each other GPU
    timeline: list[Sample] = field(default_factory=list)


class Remeasurement(Struct, kw_only=True):
    """A later measurement with the same tile, which the gate took to confirm or clear a slowdown."""

    status: Status
    reason: str | None = None
    median_ms: Milliseconds | None = None
    flags: list[str] = field(default_factory=list)


class CaseResult(Struct, kw_only=True):
    layer: str
    op: str
    pass_: str = field(name="pass")
    dtype: str
    batch: int
    backend: str
    kernel: str = "builtin"
    constant: list[str] = field(default_factory=list)  # inputs that the kernel prepared once, outside the timing
    status: Status
    reason: str | None = None
    shape: dict[str, Any]
    timing: Timing | None = None
    tile: dict[str, int] | None = None
    tile_source: str | None = None  # tuned, suite, default or file
    flops: int = 0
    useful_flops: int | None = None  # without those on padding
    bytes: int = 0
    is_product: bool = True
    repeat: Annotated[int, Meta(ge=0)] = 1  # how often the network has the layer; 0 for an aside
    step_name: str | None = None  # the step that it is part of, where the suite names its steps
    variant_of: str | None = None  # the layer of which this is one bucket, density or point of a sweep
    sweep: dict[str, int] = field(default_factory=dict)  # its value of each swept size, as LAYER.FIELD or input.FIELD
    batch_share: float | None = None  # of the batches that fall in this bucket
    tokens: int | None = None  # the steps of its sequences that are not padding
    density: float | None = None  # of a sparse product
    weight_bytes: int = 0  # that the model keeps for each repeat: its weights, or in `coefficient` their gradients
    cache_bytes: int = 0  # the same of attention's earlier keys and values
    ranks: int = 1  # more for a collective
    message_bytes: int = 0  # of a collective: over its time, this is the algorithm bandwidth
    bus_bytes: int = 0  # and this the bus bandwidth
    median_ms: Milliseconds | None = None
    samples_ms: list[Milliseconds] = field(default_factory=list)
    again: list[Remeasurement] = field(default_factory=list)
    check: Check | None = None
    baseline: Baseline | None = None
    conditions: Conditions | None = None
    usage: Usage | None = None
    tile_fill: float | None = None  # the share of its tiles' area that is output, and not padding
    examination: Examination | None = None
    energy_j: float | None = None
    flags: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)

    @property
    def work(self) -> str:
        """Equal for cases that compute the same thing, whatever their layers are called."""
        return work_key(self.op, self.shape, self.pass_, self.dtype)


def case_facts(case: Case) -> dict[str, Any]:
    """The fields of a CaseResult that follow from the case alone."""
    op = case.op
    facts = {"op": op.name, "pass": case.pass_, "dtype": case.dtype, "batch": op.batch, "shape": case.shape}
    counts = {"flops": case.flops, "useful_flops": op.useful_flops(case.pass_), "bytes": case.bytes}
    counts |= op.traffic(case.dtype)
    return facts | counts | {"is_product": op.is_product, "tokens": op.tokens, "density": op.density}


def left_out_columns(left_out: LeftOut | None) -> dict[str, Any]:
    shares = (left_out.flops_share, left_out.bytes_share) if left_out else (0.0, 0.0)
    flops_share = math.nan if left_out and not left_out.is_weighed else shares[0]
    return {"left_out": str(left_out or ""), "left_out_flops": flops_share, "left_out_bytes": shares[1]}


def work_key(op: str, shape: dict[str, Any], pass_: str, dtype: str) -> str:
    return json.dumps([op, shape, pass_, dtype], sort_keys=True, separators=(",", ":"))


class StepResult(Struct, kw_only=True):
    """A whole forward and backward pass, timed as one launch. Its collectives are no part of that."""

    backend: str
    dtype: str
    batch: int
    step_name: str | None = None
    status: Status
    reason: str | None = None
    timing: Timing | None = None
    median_ms: Milliseconds | None = None
    samples_ms: list[Milliseconds] = field(default_factory=list)
    again: list[Remeasurement] = field(default_factory=list)
    parts_ms: Milliseconds | None = None  # the sum of its cases' own times
    launches: dict[str, int] = field(default_factory=dict)  # of its cases, by backend and plugin's kernel
    own_buffers: bool = False  # its layers did not read each other's outputs
    flags: list[str] = field(default_factory=list)


class SuiteRecord(Struct, kw_only=True):
    name: str
    layers: list[dict[str, Any]] = field(default_factory=list)
    left_out: LeftOut | None = None


class Machine(Struct, kw_only=True):
    name: str
    label: str | None = None  # --machine, if it was given
    system: str | None = None


class Run(Struct, kw_only=True, dict=True):
    format: Literal[1] = 1
    id: str = ""
    started: datetime
    seconds: float | None = None
    complete: bool
    suite: SuiteRecord
    machine: Machine
    device: DeviceInfo
    software: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    ceilings: dict[str, float] = field(default_factory=dict)  # GB/s for "copy", and GFLOP/s for each dtype
    launch_floor_ms: dict[str, float] = field(default_factory=dict)  # an empty launch, by timing method
    imported: str | None = None  # the table of published times that it came from; gpubench did not measure these
    gate_threshold: float | None = None  # by which `nightly` judged it, so that later commands do too
    serving: Serving | None = None  # of a run of `llm`
    steps: list[StepResult] = field(default_factory=list)
    cases: list[CaseResult]
    path = cast(str | None, None)  # where it was read from or saved, which is no field of the file

    def __post_init__(self) -> None:
        self.started = in_utc(self.started)

    @property
    def is_verify(self) -> bool:
        return self.settings.get("command") == "verify"

    @property
    def has_every_layer(self) -> bool:
        return self.complete and not self.settings.get("layers")

    @property
    def exit_code(self) -> int:
        if {one.status for one in self.cases}.union(step.status for step in self.steps).intersection(FAILED):
            return 1
        ran = any(case.status == "ok" for case in self.cases)
        if self.serving:  # which has no answer without every layer, though it has one without its collectives
            passed = {case.layer for case in self.cases if case.status == "ok"}
            ran &= all(case.layer in passed for case in self.cases if case.ranks == 1)
        return 0 if ran and not any("too_large" in case.flags for case in self.cases) else 3
