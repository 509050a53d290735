"""In the worker: the open device, and the buffers and references that it keeps between requests."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager

from gpubench.backends import BACKENDS, Kernel, default_backends, kernel_for, load_backend
from gpubench.backends.registry import PLUGIN_KERNELS, kernel_names
from gpubench.backends.registry import backends as every_backend
from gpubench.devices import open_device
from gpubench.devices.driver import query_driver
from gpubench.devices.memory import free_host_bytes, keep_freed_memory, return_freed_memory
from gpubench.measure.bench import Bench
from gpubench.measure.evaluation import host_bytes
from gpubench.measure.ledger import Ledger
from gpubench.measure.reference import Reference
from gpubench.measure.shelf import Shelf
from gpubench.ops import OPS, Arrays, Case
from gpubench.plugin.loading import load_plugins, load_version
from gpubench.worker.group import RankGroup
from gpubench.worker.replies import Hello
from gpubench.worker.requests import OWN_BACKENDS, Job, Open
from gpubench.worker.versions import library_versions

# Of the host's free memory, what may hold references for the tuner's next round. A GPU screens at full size, and
# its host has little else to hold; a CPU screens on slices, and needs its memory for the cases themselves.
_SHELF_SHARE = 0.4
_CPU_SHELF_BYTES = 1_500_000_000


def shelf_for(device_kind: str) -> Shelf:
    room = int(_SHELF_SHARE * free_host_bytes())
    return Shelf(min(room, _CPU_SHELF_BYTES) if device_kind == "cpu" else room)


class Workbench:
    def __init__(self, request: Open, reference_work: Callable[[], AbstractContextManager[None]]) -> None:
        keep_freed_memory()
        self.device = open_device(request.device)
        info = self.device.info
        self.flush = request.flush and info.kind == "cuda"
        self._true_outputs, self._reference_work = request.true_outputs, reference_work
        self._shelf, self._ledger = shelf_for(info.kind), Ledger()
        self._open: tuple[Job, Bench] | None = None
        self._reference: Reference | None = None
        self._group = RankGroup(request.timeout_s, reference_work)

        if request.version:
            load_version(request.plugins, request.version)
        else:
            load_plugins(request.plugins)
        joining = [name for name, backend in every_backend().items() if backend.joins(info)]
        own = [*default_backends(info.kind), *joining]
        # A backend that a plugin has a kernel for counts as asked for.
        added = [name for name, _, _ in PLUGIN_KERNELS if info.kind in BACKENDS[name]]
        named = (one for name in request.backends for one in ([*own, *added] if name == OWN_BACKENDS else [name]))
        backends = list(dict.fromkeys(named))
        for backend in backends:
            load_backend(backend)
        kernels = {
            (backend, name, pass_): kernel_names(backend, name, pass_)
            for backend in backends
            for name, op in OPS.items()
            for pass_ in op.all_passes()
        }
        others = [name for name in every_backend() if OWN_BACKENDS in request.backends and name not in backends]
        reserves = [name for name in others if (one := every_backend()[name]).could_fill_in(info) and one.is_installed]
        versions = {backend: library_versions(info, backend) for backend in (*(backends or own), *reserves)}
        gpus = len(query_driver().capabilities) if info.kind == "cuda" else 0
        self.hello = Hello(info, versions, kernels, tuple(reserves), gpus)

    def can_run(self, job: Job) -> bool:
        """Whether the backend's own kernel takes the case, given the memory."""
        return job.case.op.name in load_backend(job.backend) and not self.kernel(job).unsupported()

    def kernel(self, job: Job) -> Kernel:
        kernel = kernel_for(job.backend, job.case, self.device.info, job.kernel)
        kernel.off_the_clock = self._reference_work
        return kernel

    def bench(self, job: Job, given: Arrays | None = None) -> Bench:
        """The job's buffers, in place of the last job's. `given` are inputs in place of the seeded ones."""
        if self._open is None or self._open[0] != job or given:
            self._close()
            kernel, last = self.kernel(job), self._reference
            whole_layer = self._true_outputs or kernel.recomputes_forward
            if given or not last or last.given or (last.case, last.whole_layer) != (job.case, whole_layer):
                self._reference = last = None
                self._make_room(job.case)
                last = Reference(job.case, whole_layer, given, self._shelf, self._ledger, self._reference_work)
            self._reference, self._open = last, (job, Bench(self.device, kernel, last, self.flush))
        return self._open[1]

    def reference(self, kernel: Kernel) -> Reference:
        """A reference of the caller's own. Where the host's memory is the device's, none of it stays with the last."""
        whole_layer, shelf = self._true_outputs or kernel.recomputes_forward, self._shelf
        if self.device.shares_host_memory:
            shelf = Shelf()
            return_freed_memory()
        return Reference(kernel.case, whole_layer, None, shelf, self._ledger, self._reference_work)

    def ranks(self, job: Job, places: tuple[str, ...]) -> RankGroup:
        """A rank on each of these devices. They last until the device is next used for anything else."""
        if self._open or self._reference:
            self.clear()
        self._group.begin(job, places)
        return self._group

    def free_device(self) -> None:
        """Gives back the device's memory. A host with memory of its own keeps its references."""
        if self.device.shares_host_memory:
            self.clear()
        self._close()
        self._reference = None

    def end_screening(self, case: Case) -> None:
        """A CPU's shelf holds slices, which nothing needs again once cases run at full size."""
        if self.device.info.kind == "cpu":
            self._shelf.keep_only(case)

    def clear(self) -> None:
        """Gives back all the memory that is only kept to save time."""
        self._close()
        self._reference = None
        self._shelf.clear()
        return_freed_memory()

    def _close(self) -> None:
        self._group.close()
        if self._open:
            kernel, self._open = self._open[1].kernel, None
            gc.collect(1)
            kernel.release()

    def _make_room(self, case: Case) -> None:
        """Gives up the shelf only if the memory that the allocator has kept is not enough."""
        needed = host_bytes(case) + (case.memory_bytes if self.device.shares_host_memory else 0)
        for release in (return_freed_memory, self.clear):
            if needed > free_host_bytes():
                release()
