"""Conv, dense and matmul through PyTorch, doing the same work as the other backends: bias, ReLU and mask included."""

from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel, placeholder
from gpubench.ops import Conv, Matmul
from gpubench.ops.weighted import Weighted


class TorchWeighted(TorchKernel):
    @property
    def op(self) -> Weighted:
        assert isinstance(self.case.op, Weighted)
        return self.case.op

    def space(self) -> dict[str, list[int]]:
        can_fuse = self.case.pass_ == "forward" and self.op.relu and self.op.bias
        return super().space() | ({"fused": [0, 1]} if can_fuse else {})

    def masked(self, tensors: Tensors) -> Any:
        return torch.ops.aten.threshold_backward(tensors["dy"], tensors["y"], 0) if self.op.relu else tensors["dy"]

    def rectified(self, y: Any) -> Any:
        return y.relu_() if self.op.relu else y


def lacks_16_bit_convolution(kernel: TorchKernel) -> str | None:
    dtype = kernel.case.dtype
    probe = {"float16": "_is_mkldnn_fp16_supported", "bfloat16": "_is_mkldnn_bf16_supported"}.get(dtype)
    if kernel.device.kind == "cpu" and probe and not getattr(torch.ops.mkldnn, probe)():
        return f"oneDNN has no {dtype} on this CPU, and PyTorch's fallback sums in 16 bits"
    return None


class TorchConv(TorchWeighted):
    prepares = False
    may_be_inexact = True  # Winograd's algorithm, or an FFT

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        if not lacks_16_bit_convolution(self):
            return self._convolution(tile, tensors)

        def widened() -> tuple[Any, ...]:
            """As a user of such a CPU would, with the conversions inside the time."""
            results = self._convolution(tile, {name: tensors[name].float() for name in self.inputs})()
            return tuple(result.to(tensors[name].dtype) for name, result in zip(self.outputs, results, strict=False))

        return widened

    def _convolution(self, tile: Tile, tensors: Tensors) -> PassFunction:
        op = self.op
        assert isinstance(op, Conv)
        (top, bottom), (left, right) = op.padding
        # PyTorch pads both sides alike, so its users have to copy the image to pad one side more.
        padding = [min(top, bottom), min(left, right)]
        extra = (left - padding[1], right - padding[1], top - padding[0], bottom - padding[0])
        stride, dilation = list(op.stride), list(op.dilation)

        def padded() -> Any:
            return functional.pad(tensors["x"], extra) if any(extra) else tensors["x"]

        def forward() -> tuple[Any, ...]:
            x, w, b = padded(), tensors["w"], tensors.get("b")
            if not tile.get("fused"):
                return (self.rectified(functional.conv2d(x, w, b, stride, padding, dilation, op.groups)),)
            if self.device.kind == "cuda":
                return (torch.cudnn_convolution_relu(x, w, b, stride, padding, dilation, op.groups),)
            return (
                torch.ops.mkldnn._convolution_pointwise(x, w, b, padding, stride, dilation, op.groups, "relu", [], ""),
            )

        if self.case.pass_ == "forward":
            return forward

        def backward(x: Any, w: Any, wanted: list[bool]) -> Any:
            settings = [op.filters], stride, padding, dilation, False, [0, 0], op.groups
            return torch.ops.aten.convolution_backward(self.masked(tensors), x, w, *settings, wanted)

        dy = tensors["dy"]
        if self.case.pass_ == "coefficient":
            return lambda: backward(padded(), placeholder(tile, op.weight_shape, dy), [False, True, op.bias])[1:]
        channels, height, width = op.input.shape
        shape = op.batch, channels, height + extra[2] + extra[3], width + extra[0] + extra[1]
        image = (..., slice(extra[2], extra[2] + height), slice(extra[0], extra[0] + width))
        return lambda: (backward(placeholder(tile, shape, dy), tensors["w"], [True, False, False])[0][image],)


def _output(buffer: Any, operand: Any) -> Any:
    """The runner's buffer for a product to write into, or None where PyTorch's result has another dtype."""
    return buffer if buffer.dtype == operand.dtype else None


class TorchDense(TorchWeighted):
    prepares = False

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        name = next(iter(self.case.outputs))
        out = _output(tensors[name].flatten(0, -2), tensors["x" if "x" in tensors else "w"])
        tensors = {key: values.flatten(0, 1) if values.ndim == 3 else values for key, values in tensors.items()}

        def forward() -> tuple[Any, ...]:
            x, w = tensors["x"], tensors["w"].t()
            if tile.get("fused"):
                return (torch._addmm_activation(tensors["b"], x, w, out=out),)
            y = torch.addmm(tensors["b"], x, w, out=out) if self.op.bias else torch.mm(x, w, out=out)
            return (self.rectified(y),)

        def coefficient() -> tuple[Any, ...]:
            dy = self.masked(tensors)
            return torch.mm(dy.t(), tensors["x"], out=out), dy.sum(0, dtype=torch.float32) if self.op.bias else None

        def gradient() -> tuple[Any, ...]:
            return (torch.mm(self.masked(tensors), tensors["w"], out=out),)

        return {"y": forward, "dw": coefficient, "dx": gradient}[name]

    def export(self, name: str, result: Any) -> Any:
        return result.view(self.case.outputs[name].shape)


class TorchMatmul(TorchKernel):
    prepares = False

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        assert isinstance(self.case.op, Matmul)
        op, names = self.case.op.as_forward(self.case.pass_)
        x, w = tensors[names["x"]], tensors[names["w"]]
        a, b = x.mT if op.transpose_a else x, w.mT if op.transpose_b else w
        out = _output(tensors[names["y"]], a)
        return lambda: (torch.matmul(a, b, out=out),)
