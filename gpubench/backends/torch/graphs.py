"""Records work as a CUDA graph through PyTorch, whose allocator then keeps a pool of memory for that graph alone."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gpubench.devices import Replay

Work = Callable[[Any], object]


class Stream(NamedTuple):
    """The runner's stream, as each library knows it."""

    of_cupy: Any
    of_torch: Any


@dataclass(eq=False)
class Results:
    """The tensors that a launch wrote last, whether it ran directly or in a graph."""

    tensors: list[Any] = field(default_factory=list)
    # Goes up when the launch comes to read other memory, which leaves its graphs out of date.
    version: int = 0

    def begin(self) -> None:
        """Opens a run. It frees the last run's tensors, so that PyTorch's allocator can hand them out again."""
        if _displaced is not None and self not in _displaced:
            _displaced[self] = self.tensors.copy()
        self.tensors.clear()


# During a capture: each launch that has taken part, with what it held before.
_displaced: dict[Results, list[Any]] | None = None


class _Graph(NamedTuple):
    graph: Any
    # For each launch in it: its version, and the tensors in the pool that a replay writes.
    launches: dict[Results, tuple[int, list[Any]]]

    @property
    def is_current(self) -> bool:
        return all(results.version == version for results, (version, _) in self.launches.items())


def record(stream: Stream, work: Work) -> Replay | None:
    """The replay of work that has run once already, or None if it cannot be captured. Recording runs nothing.

    Once a launch in it has prepared its inputs anew, the next replay records the work again first.
    """
    recorded = _capture(stream, work)

    def replay() -> None:
        nonlocal recorded
        if not (recorded and recorded.is_current):
            recorded = None  # gives its pool back
            recorded = _capture(stream, work)
        if not recorded:
            raise RuntimeError("PyTorch captured this work as a graph, but not again once its inputs had changed")
        with torch.cuda.stream(stream.of_torch):
            recorded.graph.replay()
        for results, (_, tensors) in recorded.launches.items():
            results.tensors[:] = tensors

    return replay if recorded else None


def _capture(stream: Stream, work: Work) -> _Graph | None:
    global _displaced
    graph, pool, displaced = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), dict[Results, list[Any]]()
    has_ended, has_worked, _displaced = False, False, displaced
    # The outer stream context is for a capture that fails to end, after which `graph` does not restore the stream.
    with torch.cuda.stream(stream.of_torch), _own_blas_workspace(), _no_collection():
        with suppress(RuntimeError):
            with (
                torch.cuda.graph(graph, pool, stream.of_torch, "thread_local"),
                suppress(Exception),  # libraries refuse a capture with errors of every type
                _refusing_to_wait(),
            ):
                work(stream.of_cupy)
                has_worked = True
            has_ended = True
        launches = {results: (results.version, results.tensors.copy()) for results in displaced}
        _displaced = None
        for results, tensors in displaced.items():
            results.tensors[:] = tensors
        if not has_ended:
            _unwind(stream, pool)
    return _Graph(graph, launches) if has_worked and has_ended else None


def _unwind(stream: Stream, pool: Any) -> None:
    """Does what PyTorch leaves undone when CUDA has invalidated a capture."""
    device = stream.of_torch.device_index
    with suppress(RuntimeError):  # later releases have done it
        torch._C._cuda_endAllocateToPool(device, pool)
    # Its random generators count as capturing, and refuse to run, until some capture ends well.
    with warnings.catch_warnings(action="ignore"), torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream.of_torch):
        pass


@contextmanager
def _own_blas_workspace() -> Iterator[None]:
    """Has cuBLAS take its workspace from the graph's pool. Deleting any graph frees the one that a stream shares."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector might free device memory or an older graph, and either invalidates a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Has PyTorch raise before it waits for the device, as `item` does, so that the capture can still end well."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
