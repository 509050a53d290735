"""`torch.cuda`'s graphs on a CPU, with the properties that make real ones hard to use.

A capture runs nothing. A replay runs no Python of the captured work: it repeats each operator on the very tensors that
the capture saw, and writes into the same results. Waiting for the device invalidates a capture, which then fails to
end, and leaves the allocator and the random generator capturing, as PyTorch 2.9 does.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from gpubench.backends.torch.graphs import Stream
from gpubench.backends.torch.vendor import TorchKernel


def _tensors(nested):
    return [leaf for leaf in pytree.tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _memory(nested):
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(nested)}


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.nodes, self.is_valid = cuda, [], True

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            self.cuda.wait()
        given = arguments, keywords or {}
        before = [(tensor, tensor.clone()) for tensor in _tensors(given)] if operator._schema.is_mutable else []
        returned = operator(*given[0], **given[1])
        for tensor, values in before:
            if tensor.is_contiguous() or 0 not in tensor.stride():
                tensor.data.copy_(values)
        fresh = [not _memory(one) & _memory(given) for one in _tensors(returned)]
        if before or any(fresh):
            given, results = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.data, (given, returned))
            results = [
                one.zero_() if is_fresh else None for one, is_fresh in zip(_tensors(results), fresh, strict=True)
            ]
            self.nodes.append((operator, given, results))
        return returned

    def replay(self):
        for operator, (arguments, keywords), results in self.nodes:
            for result, values in zip(results, _tensors(operator(*arguments, **keywords)), strict=True):
                if result is not None:
                    result.copy_(values)


class FakeCuda:
    def __init__(self, monkeypatch):
        self.capturing, self.captures, self.sync_mode = None, 0, 0
        self.open_pools, self.generator_is_capturing = [], False
        stream = Stream(None, SimpleNamespace(device_index=0))
        monkeypatch.setattr(TorchKernel, "_stream", stream)
        for name, value in {
            "CUDAGraph": lambda: Graph(self),
            "graph": self.graph,
            "graph_pool_handle": object,
            "stream": lambda stream: nullcontext(),
            "get_sync_debug_mode": lambda: self.sync_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
            "synchronize": self.synchronize,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
        monkeypatch.setattr(
            torch._C, "_cuda_endAllocateToPool", lambda device, pool: self.open_pools.remove(pool), raising=False
        )

    @property
    def is_usable(self):
        return not (self.capturing or self.open_pools or self.generator_is_capturing or self.sync_mode)

    def wait(self):
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.synchronize()

    def synchronize(self):
        if self.capturing:
            self.capturing.is_valid = False
            raise RuntimeError("operation not permitted when stream is capturing")

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        self.capturing, self.captures, self.generator_is_capturing = graph, self.captures + 1, True
        self.open_pools.append(pool)
        try:
            with graph:
                yield
        finally:
            self.capturing = None
            if not graph.is_valid:
                raise RuntimeError("operation failed due to a previous error during capture")
            self.open_pools.remove(pool)
            self.generator_is_capturing = False
