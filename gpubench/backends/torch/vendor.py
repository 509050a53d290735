"""Runs PyTorch on the runner's buffers and stream, with its precision stated rather than left to defaults."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.ops import PLAIN_DTYPES

Tensors = dict[str, Any]
# Does the pass, and returns its outputs in the order in which the op lists them.
PassFunction = Callable[[], tuple[Any, ...]]


def _shared(array: Any) -> Any:
    """A tensor over the same memory. It goes through bytes, because NumPy cannot export bfloat16."""
    raw = array.reshape(-1).view(np.uint8)
    tensor = torch.from_numpy(raw) if isinstance(raw, np.ndarray) else torch.from_dlpack(raw)
    return tensor.view(getattr(torch, array.dtype.name)).reshape(array.shape)


class TorchKernel(Kernel):
    """Its "tile" is PyTorch's own choices, all of which are tried."""

    dtypes: ClassVar[tuple[str, ...]] = PLAIN_DTYPES
    is_vendor = is_library = True

    @abstractmethod
    def step(self, tile: Tile, inputs: Tensors) -> PassFunction: ...

    def export(self, name: str, result: Any) -> Any:
        """An output as the op defines it."""
        return result

    def space(self) -> dict[str, list[int]]:
        has_images = any(len(tensor.shape) == 4 for tensor in self.case.inputs.values())
        return {"channels_last": [1, 0]} if has_images else {}

    def unsupported(self) -> str | None:
        if reason := super().unsupported():
            return reason
        if self.device.kind == "cpu":
            return "a CPU has no tf32" if self.case.dtype == "tf32" else None
        if not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} cannot use the GPU; install a CUDA build that suits the driver"
        if self.case.dtype in ("tf32", "bfloat16") and self.device.sm < 80:
            return f"{self.case.dtype} needs sm_80 or later; this GPU is {self.device.architecture}"
        return None

    def hidden_bytes(self) -> int:
        return 2 * self.case.memory_bytes

    def _configure(self) -> None:
        precision = "tf32" if self.case.dtype == "tf32" else "ieee"
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = precision == "tf32"  # or whatever reads this older flag raises
        torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = precision
        torch.backends.cudnn.rnn.fp32_precision = precision
        torch.backends.mkldnn.fp32_precision = "ieee"
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        if self.device.kind == "cpu":
            torch.set_num_threads(self.device.units)
        else:
            torch.cuda.set_device(self.device.index)

    def release(self) -> None:
        """PyTorch keeps what it has freed, and the next case's buffers do not come from its allocator."""
        if self.device.kind == "cuda" and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def _on_stream(self) -> Callable[[], AbstractContextManager[Any]]:
        if self.device.kind == "cpu":
            return nullcontext
        import cupy

        stream = torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr, self.device.index)
        return lambda: torch.cuda.stream(stream)

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        self._configure()
        on_stream, results = self._on_stream(), list[Any]()
        layout = torch.channels_last if tile.get("channels_last") else torch.contiguous_format
        with on_stream():
            tensors = {name: _shared(buffers[name]) for name in self.inputs | self.outputs}
        step: PassFunction

        def refresh() -> None:
            nonlocal step
            inputs = {name: tensors[name] for name in self.inputs}
            with on_stream():
                laid_out = {n: t.contiguous(memory_format=layout) if t.ndim == 4 else t for n, t in inputs.items()}
                step = self.step(tile, laid_out)

        def run(stream: Any) -> None:
            results.clear()  # frees the last outputs, so that PyTorch's allocator can hand them out again
            with on_stream():
                results.extend(step())

        def collect() -> None:
            with on_stream():
                for name, result in zip(self.outputs, results, strict=False):
                    tensors[name].copy_(self.export(name, result))

        refresh()
        # A graph recorded behind the back of PyTorch's allocator would replay into memory that it has since reused.
        return Launch(run, collect, capturable=False, refresh=refresh)
