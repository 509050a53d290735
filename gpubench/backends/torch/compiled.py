"""For a formula that takes PyTorch several kernels: its tile races it against what `torch.compile` makes of it."""

import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from gpubench.backends import Tile
from gpubench.backends.torch.vendor import TorchKernel

# On a CPU, checking a compiled function's guards takes as long as the plain formula does on this many elements.
_LEAST_ELEMENTS = 4096


def configure_compiler() -> None:
    import torch._dynamo.config
    import torch._functorch.config

    # A step holds many shapes of one function, and past its eighth it would no longer be compiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    torch._functorch.config.donated_buffer = False  # a backward pass that frees its buffers runs only once


@cache
def _compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    def never_eager(*arguments: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile is switched off")
        return formula(*arguments)

    # With one thread it starts no pool of processes, which would still be loading while the kernel is timed.
    function: Callable[..., Any] = torch.compile(
        never_eager, fullgraph=True, dynamic=False, options={"compile_threads": 1}
    )
    return function


def _obstacle(device_kind: str) -> str | None:
    """What is known to stop `torch.compile` here, without the seconds that it takes to import."""
    if "1" in (os.environ.get("TORCH_COMPILE_DISABLE"), os.environ.get("TORCHDYNAMO_DISABLE")):
        return "torch.compile is switched off"
    if device_kind == "cuda":
        return None if find_spec("triton") else "torch.compile needs Triton"
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return None if any(map(shutil.which, compilers)) else "torch.compile needs a C++ compiler"


class Fusable(TorchKernel):
    def space(self) -> dict[str, list[int]]:
        elements = max(tensor.size for tensor in self.case.tensors.values())
        if self.device.kind == "cpu" and elements < _LEAST_ELEMENTS:
            return super().space()
        return super().space() | {"compiled": [0] if _obstacle(self.device.kind) else [0, 1]}

    def impossible(self, tile: Tile) -> str | None:
        return _obstacle(self.device.kind) if tile.get("compiled") else None

    def may_be_refused(self, tile: Tile) -> bool:
        return bool(tile.get("compiled"))

    def form(self, tile: Tile, formula: Callable[..., Any]) -> Callable[..., Any]:
        if not tile.get("compiled"):
            return formula
        configure_compiler()
        return _compiled(formula)
