"""What is known of one job's tiles, from this run and from earlier ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpubench.backends import Tile
from gpubench.backends.kernel import Origin
from gpubench.files import digest
from gpubench.ops import Case
from gpubench.results.format import Trial, work_key
from gpubench.tuning.cache import Conclusion, TrialCache, tile_key
from gpubench.tuning.effort import DEFAULT_TRIALS, FLOPS_A_BYTE, Effort
from gpubench.worker import Job
from gpubench.worker.replies import Candidates, Hello, Plan


def cost_of(case: Case) -> float:
    """A guess at a case's time, in no unit, that depends on nothing measured."""
    return case.flops + FLOPS_A_BYTE * case.bytes


@dataclass(eq=False)
class Tuning:
    job: Job
    plan: Plan
    cache: TrialCache
    most: int  # trials
    repeat: int = 1  # how often the step has the job
    share: float = 1.0  # its part of the run's work
    leader: "Tuning | None" = None  # the same case on the backend that this one follows
    kin: list["Tuning"] = field(default_factory=list, repr=False)  # the same kernel on other shapes
    remembered: Conclusion | None = None  # an earlier search that this run would not improve on
    candidates: Candidates | None = None
    has_tried_all: bool = False
    is_given_up: bool = False  # its candidates could not be listed
    allowed_s: float = 0.0  # its part of the time that the run gave to screening
    notes: list[str] = field(default_factory=list)

    @cached_property
    def screened(self) -> Job:
        """The job on which trials and races run."""
        return replace(self.job, case=self.plan.trial_case)

    @cached_property
    def slice_share(self) -> float:
        return cost_of(self.screened.case) / cost_of(self.job.case)

    @cached_property
    def baselines(self) -> list[Tile]:
        """The default and the suite's tile."""
        return [self.plan.default] if self.plan.start == self.plan.default else [self.plan.default, self.plan.start]

    @cached_property
    def space(self) -> str:
        return digest(self.plan.space, self.baselines)

    def is_in_space(self, tile: Tile) -> bool:
        return tile in self.baselines or all(tile.get(name) in values for name, values in self.plan.space.items())

    def has_tried(self, tile: Tile) -> bool:
        return tile_key(tile) in self.cache.trials

    @property
    def trials(self) -> list[Trial]:
        """Those within the present space, in the order in which they first ran."""
        return [trial for trial in self.cache.trials.values() if self.is_in_space(trial.tile)]

    @property
    def to_retry(self) -> list[Tile]:
        return list(filter(self.is_in_space, self.cache.to_retry.values()))

    @property
    def ranked(self) -> list[Tile]:
        """The tiles that worked, fastest first."""
        timed = [(trial.median_ms, trial.tile) for trial in self.trials if trial.median_ms is not None]
        return [tile for _, tile in sorted(timed, key=lambda pair: pair[0])]

    @property
    def likeliest(self) -> Tile:
        """The tile that would win if nothing more were tried."""
        return self.remembered.tile if self.remembered else next(iter(self.ranked), self.plan.default)

    @property
    def best_ms(self) -> float:
        """On the slice; 0 before any tile has worked."""
        return min((trial.median_ms for trial in self.trials if trial.median_ms is not None), default=0.0)

    @property
    def step_ms(self) -> float:
        """What the job is expected to add to a step."""
        return self.repeat * self.best_ms / self.slice_share

    @property
    def baseline(self) -> Tile | None:
        """The better of the baselines, once that is known: a gain over one of them alone would flatter the tuner."""
        own = next((tile for tile in self.ranked if tile in self.baselines), None)
        if all(map(self.has_tried, self.baselines)):
            return own
        return own if self.leader and self.leader.baseline == own else None

    @property
    def is_finished(self) -> bool:
        return self.has_tried_all or self.is_given_up or (len(self.trials) >= self.most and not self.to_retry)

    def is_starved(self, effort: Effort) -> bool:
        enough = effort.profile.enough_for_followers if self.leader else effort.profile.enough
        return not (self.remembered or self.is_finished) and len(self.trials) < enough

    def recall(self, effort: Effort) -> None:
        """Takes over an earlier conclusion, unless this run would search further."""
        earlier = self.cache.conclusions.get(self.space)
        planned_s = self.share * effort.worthwhile_s(0)
        if not earlier or earlier.trials < self.most:
            return
        if earlier.seconds is not None and planned_s > effort.profile.more_effort * earlier.seconds:
            return
        if self.to_retry and effort.budget_s:
            self.most = len(self.trials) + len(self.to_retry)
        elif earlier.tile in self.ranked:
            self.remembered = earlier

    def forget(self) -> None:
        self.cache.forget()
        self.remembered, self.has_tried_all = None, False


def has_choice(plan: Plan) -> bool:
    return plan.start != plan.default or math.prod(map(len, plan.space.values())) > 1


def tunings_for(
    planned: Sequence[tuple[Job, Plan, int]], hello: Hello, effort: Effort, flush: bool, warn: Callable[[str], None]
) -> dict[Job, Tuning]:
    """From each job with its plan and how often the step has it."""
    tunings: dict[Job, Tuning] = {}
    families: dict[tuple[str, ...], list[Tuning]] = defaultdict(list)
    # The vendor's few settings are outside the budget, so that adding it changes nothing for the others.
    total = sum(repeat * cost_of(job.case) for job, plan, repeat in planned if plan.origin is not Origin.VENDOR) or 1.0
    for job, plan, repeat in planned:
        cache = TrialCache(_cache_key(job, plan, hello, flush), warn)
        if effort.retune:
            cache.forget()
        kin = families[job.backend, job.kernel, job.case.op.name, job.case.pass_, job.case.dtype]
        if plan.origin is Origin.VENDOR:
            most, share = DEFAULT_TRIALS, 0.0
        else:
            most, share = effort.trials, repeat * cost_of(job.case) / total
        tunings[job] = Tuning(job, plan, cache, most, repeat, share, kin=kin)
        kin.append(tunings[job])
    for job, tuning in tunings.items():
        leader = tunings.get(replace(job, backend=tuning.plan.follows or ""))
        tuning.leader = leader if leader and leader.plan.space == tuning.plan.space else None
        tuning.recall(effort)
    return tunings


def _cache_key(job: Job, plan: Plan, hello: Hello, flush: bool) -> str:
    case, device = job.case, hello.device
    what = work_key(case.op.name, case.shape, case.pass_, case.dtype), plan.trial_case.shape
    where = device.name, device.architecture, device.units, flush or device.kind == "cpu"
    return digest(what, job.backend, job.kernel, plan.fingerprint, where, hello.versions[job.backend])
