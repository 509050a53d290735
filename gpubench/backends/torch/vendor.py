"""Runs PyTorch on the runner's buffers and stream, with its precision stated rather than left to defaults."""

import sys
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.kernel import Declined, Origin
from gpubench.backends.torch.graphs import Results, Stream, record
from gpubench.backends.torch.precision import keep_precision, set_precision
from gpubench.devices import DeviceInfo
from gpubench.ops import PLAIN_DTYPES, Case

Tensors = dict[str, Any]
# Does the pass, and returns its outputs in the order in which the op lists them.
PassFunction = Callable[[], tuple[Any, ...]]


def _shared(array: Any) -> Any:
    """A tensor over the same memory. It goes through bytes, because NumPy cannot export bfloat16."""
    raw = array.reshape(-1).view(np.uint8)
    tensor = torch.from_numpy(raw) if isinstance(raw, np.ndarray) else torch.from_dlpack(raw)
    return tensor.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def layout_of(tile: Tile) -> Any:
    return torch.channels_last if tile.get("channels_last") else torch.contiguous_format


def placeholder(tile: Tile, shape: tuple[int, ...], like: Any) -> Any:
    """An operand that a backward pass does not read, but of which PyTorch wants the shape and layout."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout_of(tile))


def _memory(tensor: Any) -> int:
    """The same for all views of one allocation."""
    return int(tensor.untyped_storage().data_ptr())


def _poison(result: Any, spared: set[int]) -> None:
    """Spoils a result that has been read. The next run gets the same memory, and must not pass on what was left."""
    for tensor in result if isinstance(result, tuple | list) else [result]:
        if _memory(tensor) not in spared:
            with torch.inference_mode():  # in which a function may have made it
                tensor.fill_(torch.nan if tensor.is_floating_point() else -1)


class TorchKernel(Kernel):
    """Its "tile" is PyTorch's own choices, all of which are tried."""

    dtypes: ClassVar[tuple[str, ...]] = PLAIN_DTYPES
    origin = Origin.VENDOR
    rounds_sums = True

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self._accepted: list[Tile] = []

    @abstractmethod
    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        """The pass on the inputs, which are in the tile's layout. It may write into the outputs, which are not."""

    @property
    def prepares(self) -> bool:
        """Whether `step` works anything out from the inputs' values, and so has to be called again when they change."""
        return True

    def may_be_refused(self, tile: Tile) -> bool:
        """Whether only running a tile shows if PyTorch has it. An error then makes it invalid, and is no crash."""
        return False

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
        set_precision(self.case.dtype)
        torch.backends.cudnn.benchmark = True
        if self.device.kind == "cpu":
            torch.set_num_threads(self.device.units)
        else:
            torch.cuda.set_device(self.device.index)

    def release(self) -> None:
        """PyTorch keeps what it has freed, and the next case's buffers do not come from its allocator."""
        if "torch._dynamo" in sys.modules:  # or torch.compile would serve later cases with code for any shape
            torch.compiler.reset()
        if self.device.kind == "cuda" and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    @cached_property
    def _stream(self) -> Stream | None:
        if self.device.kind == "cpu":
            return None
        import cupy

        stream = cupy.cuda.get_current_stream()
        return Stream(stream, torch.cuda.ExternalStream(stream.ptr, self.device.index))

    def _in_place(self) -> AbstractContextManager[Any]:
        """Puts PyTorch on the runner's stream, at this case's precision. A step's other launches may have another."""
        keep_precision(self.case.dtype)
        return torch.cuda.stream(self._stream.of_torch) if self._stream else nullcontext()

    def _launch(self, step: PassFunction, results: Results, **hooks: Any) -> Launch:
        def run(stream: Any) -> None:
            results.begin()
            with self._in_place():
                results.tensors.extend(step())

        # A graph recorded behind the back of PyTorch's allocator would replay into memory that it has since reused.
        recorder = partial(record, self._stream) if self._stream else None
        return Launch(run, record=recorder, discard=results.tensors.clear, **hooks)

    @contextmanager
    def _declining(self) -> Iterator[None]:
        try:
            with self.off_the_clock(), warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:  # its compiler's errors are of many types
            if self.device.kind == "cuda":
                torch.cuda.synchronize()  # raises after a fault, which is a crash after all
            cause = " ".join(str(error).split())[:300]
            raise Declined(f"PyTorch cannot run this form: {type(error).__name__}: {cause}") from None

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        self._configure()
        with self._in_place():
            shared = {name: _shared(buffers[name]) for name in self.inputs | self.outputs}
            images = [name for name in self.inputs if shared[name].ndim == 4 and tile.get("channels_last")]
            tensors = shared | {name: shared[name].contiguous(memory_format=torch.channels_last) for name in images}
            is_new = self.may_be_refused(tile) and tile not in self._accepted
            with self._declining() if is_new else nullcontext():
                steps = [self.step(tile, tensors)]
                if is_new:
                    steps[0]()
                    self._accepted.append(tile)
        results, given = Results(), {_memory(tensor) for tensor in (*shared.values(), *tensors.values())}

        def refresh() -> None:
            results.tensors.clear()
            with self._in_place():
                for name in images:
                    tensors[name].copy_(shared[name])
                if self.prepares:
                    steps.clear()  # frees what it had prepared
                    steps.append(self.step(tile, tensors))
                    results.version += 1

        def collect() -> None:
            written = list(zip(self.outputs, results.tensors, strict=False))
            results.tensors.clear()
            with self._in_place(), torch.no_grad():
                for name, result in written:
                    if _memory(exported := self.export(name, result)) != _memory(shared[name]):
                        shared[name].copy_(exported)
                for _, result in written:
                    _poison(result, given)

        return self._launch(lambda: steps[0](), results, collect=collect, refresh=refresh)
