"""A model of the worker, on a virtual clock, for testing the tuner's policy without timing anything."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec import structs

from benchmarks.virtual import VirtualClock, VirtualCompilers
from gpubench.backends import Kernel
from gpubench.backends.kernel import Origin
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Matmul
from gpubench.results.format import Baseline, Timing, Trial
from gpubench.runner.tuner import Budget, Lab, finish, screen, tunings_for
from gpubench.tuning.effort import PROFILES, Effort
from gpubench.worker import Failed, Job, Measured, Passed, WorkerFailure, planning, requests
from gpubench.worker.replies import Hello, PackedBuild

GPU = DeviceInfo(kind="cuda", name="model", architecture="sm_90")


def job(size=64, backend="cupy", kernel="builtin"):
    return Job(Case(Matmul(m=size, n=64, k=64), "forward"), backend, kernel)


class Model:
    """`ms(job, n)` is tile n's time, or "wrong", "crashed" or "timeout". A trial takes a second, as does a compile."""

    def __init__(self, ms=lambda job, n: 1 + abs(n - 7) / 10, tiles=100, noise=0.0, seed=0, kind="cuda", cores=4):
        self.ms, self.tiles, self.noise, self.random, self.cores = ms, tiles, noise, random.Random(seed), cores
        self.info, self.suggested, self.slice = structs.replace(GPU, kind=kind), {}, None
        self.origin, self.wrong_on_hard_data = None, set()  # tiles that pass their trials
        self.versions, self.compile_s, self.trial_s = {}, 0.0, 1.0

    def run(self, *jobs, **effort):
        """Each job's finding. A run leaves its clock, its requests and its budget behind."""
        self.clock, self.asked, self.patience = VirtualClock(), [], []
        effort = Effort(PROFILES[self.info.kind], **effort)
        planned = [(one, self._plan(one), 1) for one in jobs]
        tunings = tunings_for(planned, self.hello(), effort, True, pytest.fail)
        self.budget = Budget(effort.budget_s, self.clock)
        lab = Lab(self, VirtualCompilers(self.clock, self.cores, lambda build: self.compile_s), effort, self.budget)
        screen(list(tunings.values()), lab)
        return [finish(tuning, lab, requests.Sampling()) for tuning in tunings.values()]

    @property
    def tried(self):
        return [(request.job, request.tile["n"]) for request in self.asked if isinstance(request, requests.TryTile)]

    @property
    def counts(self):
        return Counter(one for one, _ in self.tried)

    def _kernel(self, one):
        model = self

        class Tiles(Kernel):
            origin = model.origin or (Origin.OWN if one.kernel == "builtin" else Origin.PLUGIN)
            follows_suite, follows = True, "cupy" if one.backend == "numba" else None

            def space(self):
                return {"n": list(range(1, model.tiles + 1))}

            def trial_case(self):
                return replace(self.case, op=self.case.op.model_copy(update=model.slice)) if model.slice else self.case

            def bind(self, tile, buffers):
                raise AssertionError("only its times are used")

        return Tiles(one.case, self.info)

    def _plan(self, one):
        device = SimpleNamespace(info=self.info, shares_host_memory=True, free_bytes=lambda: 1e15)
        return planning.plan(self._kernel(one), device, requests.MakePlan(one, self.suggested))

    def _timed(self, one, tile):
        ms = self.ms(one, tile["n"])
        if ms in ("crashed", "timeout"):
            raise WorkerFailure(ms, "planted")
        return ms if ms == "wrong" else ms * self.random.gauss(1, self.noise)

    def hello(self):
        return Hello(self.info, {name: self.versions.get(name, {}) for name in ("cupy", "numba", "torch")}, {})

    def ask(self, request, patience_s=None):
        self.asked.append(request)
        match request:
            case requests.ListCandidates(one, plan):
                return planning.candidates(self._kernel(one), plan)
            case requests.ListBuilds(one, tiles):
                return [[PackedBuild(repr((one, tile)), b"")] for tile in tiles]
            case requests.TryTile(one, tile):
                self.patience.append(patience_s)
                self.clock.advance(self.trial_s)
                ms = self._timed(one, tile)
                return (
                    Trial(tile=tile, status="wrong") if ms == "wrong" else Trial(tile=tile, status="ok", median_ms=ms)
                )
            case requests.Race(one, tiles):
                return [self._timed(one, tile) for tile in tiles]
            case requests.Confirm(_, tile) | requests.Verify(_, tile) if tile["n"] in self.wrong_on_hard_data:
                return Failed("wrong", "on hard data")
            case requests.Verify():
                return Passed()
            case requests.Confirm(one, tile, rival):
                if (ms := self._timed(one, tile)) == "wrong":
                    return Failed("wrong", "planted")
                baseline = rival and Baseline(tile=rival, gain=self._timed(one, rival) / ms)
                timing = Timing(method="graph", flush=True)
                return Measured(timing=timing, median_ms=ms, samples_ms=[ms], baseline=baseline)
        return None
