"""One op, pass and dtype: the unit that is tuned, checked and timed."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from gpubench.ops.dtypes import DTYPES, DType
from gpubench.ops.op import Op, Tensor
from gpubench.ops.precision import PRECISIONS, Precision

SCALE = Tensor((1,), "matrix", always_float32=True)


@lru_cache(maxsize=10_000)  # a suite's layers, which are all checked before any is counted
def tensors_of(op: Op) -> dict[str, Tensor]:
    return op.tensors()


@dataclass(frozen=True)
class Case:
    """Equal cases do equal work, whichever layers they came from."""

    op: Op
    pass_: str
    dtype: str = "float32"

    @property
    def scales(self) -> dict[str, str]:
        """The name of each operand's scale, in a precision that has them."""
        return {name: f"{name}_scale" for name in self.op.scaled_operands(self.pass_)} if self.precision.scaled else {}

    @property
    def inputs(self) -> dict[str, Tensor]:
        tensors = tensors_of(self.op)
        return {name: tensors[name] for name in self.op.reads(self.pass_)} | dict.fromkeys(self.scales.values(), SCALE)

    @property
    def outputs(self) -> dict[str, Tensor]:
        tensors = tensors_of(self.op)
        return {name: tensors[name] for name in self.op.writes(self.pass_)}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.inputs | self.outputs

    @property
    def updated(self) -> dict[str, Tensor]:
        """Those that the pass both reads and writes."""
        return {name: tensor for name, tensor in self.outputs.items() if name in self.op.reads(self.pass_)}

    @property
    def precision(self) -> Precision:
        return PRECISIONS[self.dtype]

    @property
    def shape(self) -> dict[str, Any]:
        return self.op.describe()

    @property
    def flops(self) -> int:
        return self.op.flops(self.pass_)

    @property
    def bytes(self) -> int:
        """The least traffic possible: each tensor read or written once."""
        return sum(
            round(tensor.size * (tensor.touched or self.op.read_share(self.pass_, name) or 1))
            * self.itemsize(tensor, written)
            for written, side in ((False, self.inputs), (True, self.outputs))
            for name, tensor in side.items()
            if written or not tensor.only_stored_to
        )

    @property
    def memory_bytes(self) -> int:
        outputs = self.outputs
        return sum(tensor.size * self.itemsize(tensor, name in outputs) for name, tensor in self.tensors.items())

    @property
    def weight_bytes(self) -> int:
        """What the op's parameters take as they are stored, with their scales."""
        packed = [tensor for tensor in self.inputs.values() if tensor.code or tensor.is_scale]
        coded = sum(tensor.size * tensor.code.per_byte for tensor in packed if tensor.code and not tensor.is_scale)
        plain_bytes = (self.op.parameters - coded) * self.precision.operands.itemsize
        return plain_bytes + sum(tensor.size * self.itemsize(tensor) for tensor in packed)

    def dtype_of(self, tensor: Tensor, written: bool = False) -> DType:
        """A bias, and the output that a ReLU's mask is read from, are in the output's format."""
        precision, is_output = self.precision, written or tensor.role == "bias" or tensor.source == "rectified"
        if tensor.is_scale and not tensor.always_float32:
            return precision.output if precision.output.itemsize == 2 else DTYPES["bfloat16"]
        return precision.accumulator if tensor.always_float32 else precision.output if is_output else precision.operands

    def itemsize(self, tensor: Tensor, written: bool = False) -> int:
        if tensor.is_integer or tensor.code:
            return 1 if tensor.code else self.storage(tensor).itemsize
        return self.dtype_of(tensor, written).itemsize

    def storage(self, tensor: Tensor, written: bool = False) -> np.dtype:
        if tensor.code:
            return tensor.code.storage
        if tensor.role == "integers":
            return np.dtype(np.int32)
        if tensor.role == "index":
            # 255 stays free to mark an index that was never written.
            return np.dtype(np.uint8 if tensor.limit <= 255 else np.int32)
        return self.dtype_of(tensor, written).storage

    def with_batch(self, batch: int) -> "Case":
        return replace(self, op=self.op.with_batch(batch))
