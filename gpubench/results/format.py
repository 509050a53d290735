"""Format 1 of the result file. Fields are only ever added, with defaults, and unknown ones are kept."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from gpubench.devices import DeviceInfo
from gpubench.devices.conditions import CardState, Conditions
from gpubench.ops import Case
from gpubench.suite.model import LeftOut

FORMAT = 1
FAILED = ("wrong", "crashed", "timeout")
UNTUNED = "untuned"  # the flag of a case that the tuning budget never reached

Status = Literal["ok", "wrong", "crashed", "timeout", "skipped"]
Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Moment = Annotated[datetime, AfterValidator(lambda t: t.astimezone(UTC) if t.tzinfo else t.replace(tzinfo=UTC))]


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", populate_by_name=True)


class Trial(Record):
    tile: dict[str, int]
    status: Literal["ok", "wrong", "crashed", "timeout", "invalid", "compile_error"]
    reason: str | None = None
    median_ms: Milliseconds | None = None
    batch: int | None = None  # when it ran on a slice of the batch
    share: float | None = None  # of the case's work, when it ran on any slice
    cached: bool = False


class Timing(Record):
    method: str  # graph, launch or clock
    flush: bool


class Check(Record):
    """Errors are over the summed terms' magnitudes, and null where an output was NaN."""

    error: float | None
    bound: float
    rms_error: float | None = None
    rms_bound: float | None = None
    exact: str = "none"  # passed, failed, skipped or none
    inexact: bool = False  # the bounds are those of an algorithm that rounds more by design
    hard_data: list[str] = Field(default_factory=list)  # the sets of the op's that it passed
    metrics: dict[str, float] = Field(default_factory=dict)  # of a loss's output, such as perplexity


class Baseline(Record):
    """The better of the suite's tile and the default, and its time over the winner's when they were timed together."""

    tile: dict[str, int]
    gain: float


class Usage(Record):
    """What the case's main GPU kernel takes."""

    threads: int
    registers: int
    shared_bytes: int
    local_bytes: int
    occupancy: float
    blocks: int | None = None  # of its grid
    resident_blocks: int | None = None  # that fit on a multiprocessor


class Sample(Record):
    """One sample of a sustained measurement."""

    seconds: float
    ms: Milliseconds
    clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None


class Examination(Record):
    """What a health probe found besides its time."""

    card: CardState | None = None
    figures: dict[str, float] = Field(default_factory=dict)  # tested_bytes, or the GB/s to each other GPU
    timeline: list[Sample] = Field(default_factory=list)


class CaseResult(Record):
    layer: str
    op: str
    pass_: str = Field(alias="pass")
    dtype: str
    batch: int
    backend: str
    kernel: str = "builtin"
    constant: list[str] = Field(default_factory=list)  # inputs that the kernel prepared once, outside the timing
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
    repeat: int = Field(default=1, ge=0)  # how often the network has the layer; 0 for an aside
    variant_of: str | None = None  # the layer of which this is one bucket, density or point of a sweep
    sweep: dict[str, int] = Field(default_factory=dict)  # its value of each swept size, as LAYER.FIELD or input.FIELD
    batch_share: float | None = None  # of the batches that fall in this bucket
    tokens: int | None = None  # the steps of its sequences that are not padding
    density: float | None = None  # of a sparse product
    median_ms: Milliseconds | None = None
    samples_ms: list[Milliseconds] = Field(default_factory=list)
    check: Check | None = None
    baseline: Baseline | None = None
    conditions: Conditions | None = None
    usage: Usage | None = None
    tile_fill: float | None = None  # the share of its tiles' area that is output, and not padding
    examination: Examination | None = None
    energy_j: float | None = None
    flags: list[str] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    trials: list[Trial] = Field(default_factory=list)

    @property
    def work(self) -> str:
        """Equal for cases that compute the same thing, whatever their layers are called."""
        return work_key(self.op, self.shape, self.pass_, self.dtype)

    @property
    def kernel_key(self) -> str:
        return kernel_key(self.kernel, self.constant)


def kernel_key(kernel: str, constant: Sequence[str]) -> str:
    """A kernel that prepares inputs once does less in a launch, so its times are not those of one that does not."""
    return f"{kernel} (constant {', '.join(sorted(constant))})" if constant else kernel


def case_facts(case: Case) -> dict[str, Any]:
    """The fields of a CaseResult that follow from the case alone."""
    op = case.op
    facts = {"op": op.name, "pass": case.pass_, "dtype": case.dtype, "batch": op.batch, "shape": case.shape}
    counts = {"flops": case.flops, "useful_flops": op.useful_flops(case.pass_), "bytes": case.bytes}
    return facts | counts | {"is_product": op.is_product, "tokens": op.tokens, "density": op.density}


def work_key(op: str, shape: dict[str, Any], pass_: str, dtype: str) -> str:
    return json.dumps([op, shape, pass_, dtype], sort_keys=True, separators=(",", ":"))


MODULE = "module"  # the backend of a step that is a PyTorch module's own


class StepResult(Record):
    """A whole forward and backward pass, timed as one launch."""

    backend: str
    dtype: str
    batch: int
    status: Status
    reason: str | None = None
    timing: Timing | None = None
    median_ms: Milliseconds | None = None
    samples_ms: list[Milliseconds] = Field(default_factory=list)
    parts_ms: Milliseconds | None = None  # the sum of its cases' own times
    launches: dict[str, int] = Field(default_factory=dict)  # of its cases, by backend and plugin's kernel
    own_buffers: bool = False  # its layers did not read each other's outputs
    flags: list[str] = Field(default_factory=list)


class SuiteRecord(Record):
    name: str
    layers: list[dict[str, Any]] = Field(default_factory=list)
    left_out: LeftOut | None = None


class Machine(Record):
    name: str
    label: str | None = None  # --machine, if it was given
    system: str | None = None


class Run(Record):
    format: Literal[1] = 1
    id: str = ""
    started: Moment
    seconds: float | None = None
    complete: bool
    suite: SuiteRecord
    machine: Machine
    device: DeviceInfo
    software: dict[str, Any] = Field(default_factory=dict)
    tags: dict[str, str] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)
    ceilings: dict[str, float] = Field(default_factory=dict)  # GB/s for "copy", and GFLOP/s for each dtype
    launch_floor_ms: dict[str, float] = Field(default_factory=dict)  # an empty launch, by timing method
    imported: str | None = None  # the table of published times that it came from; gpubench did not measure these
    steps: list[StepResult] = Field(default_factory=list)
    cases: list[CaseResult]
    path: str | None = Field(default=None, exclude=True)  # where it was read from or saved

    @property
    def is_verify(self) -> bool:
        return self.settings.get("command") == "verify"

    @property
    def exit_code(self) -> int:
        if {one.status for one in self.cases}.union(step.status for step in self.steps).intersection(FAILED):
            return 1
        ran = any(case.status == "ok" for case in self.cases)
        return 0 if ran and not any("too_large" in case.flags for case in self.cases) else 3
